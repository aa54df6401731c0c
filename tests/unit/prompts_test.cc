#include "worker/engine/infer/prompts.h"

#include "proto/job.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/model.proto.h"
#include "proto/model.proto.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {
namespace {

using Ids = std::vector<int32_t>;

class PromptsFolder : public Scratch {
 public:
  Prompts open(std::string_view lines, int vocabulary = 256, const std::string& tokenizer = "auto") {
    v1::Job job;
    job.mutable_model()->set_config_json("{}");
    job.mutable_data()->set_tokenizer(tokenizer);
    job.mutable_generate()->set_prompts(write("p.jsonl", lines));
    v1::Plan plan;
    plan.set_sequence_length(4);
    plan.mutable_architecture()->set_vocab_size(vocabulary);
    return {job, find_prompts(job, {}), plan, [this](const std::string& notice) { notices += notice; }};
  }

  std::string notices;
};

}  // namespace

TEST_CASE("prompts come in order, as text or as tokens") {
  PromptsFolder file;
  Prompts prompts =
      file.open("\xEF\xBB\xBF{\"prompt\": \"ab\"}\r\n\r\n{\"tokens\": [1]}\n{\"tokens\": [7, 8]}");
  CHECK(prompts.count() == 3);
  CHECK(prompts.next() == Ids{'a', 'b'});
  prompts.skip(1);
  CHECK(prompts.next() == Ids{7, 8});
  CHECK(prompts.text_of(Ids{'h', 0xC3, 0xA9, 0xC3}) == "hé\uFFFD");
}

TEST_CASE("a prompt that cannot be run is named by its line") {
  PromptsFolder file;
  const auto with = [&](const std::string& line) { file.open("{\"tokens\": [1]}\n\n" + line); };
  CHECK_THROWS_WITH(with(R"({"prompt": ""})"), has("p.jsonl:3: this prompt has no tokens"));
  CHECK_THROWS_WITH(with(R"({"prompt": "abcd"})"), has("p.jsonl:3") && has("data.sequence_length"));
  CHECK_THROWS_WITH(with(R"({"tokens": [256]})"), has("p.jsonl:3: a token has id 256"));
  CHECK_THROWS_WITH(with(R"({"tokens": [-1]})"), has("p.jsonl:3: -1 in 'tokens'"));
  CHECK_THROWS_WITH(with(R"({"text": "a"})"), has("p.jsonl:3: a row needs 'prompt', 'messages' or 'tokens'"));
  CHECK_THROWS_WITH(with(R"({"prompt": "a", "tokens": [1]})"), has("remove one"));
  CHECK_THROWS_WITH(file.open("\n"), has("has no prompts"));
}

TEST_CASE("completions have text only under a tokenizer that covers the vocabulary") {
  PromptsFolder file;
  const char* line = R"({"tokens": [1]})";
  CHECK(!file.open(line, 257).text_of(Ids{'a'}));
  CHECK(file.open(line, 512, golden("tokenizer.json")).text_of(Ids{480, 500}) == "two word");
  CHECK(file.notices.empty());
  const std::string marked = golden("tokenizers/llama2.json");
  const Json vocabulary = json_in(marked)["model"]["vocab"];
  CHECK(file.open(line, static_cast<int>(vocabulary.size()), marked)
            .text_of(Ids{vocabulary["▁"], vocabulary["a"]}) == " a");
  CHECK(!file.open(line, 5000, golden("tokenizer.json")).text_of(Ids{480}));
  CHECK_THAT(file.notices, has("tokens but no text"));
}

}  // namespace tlcoord::test
