#include "common/data/corpus.h"

#include "common/base/text.h"
#include "common/data/token_writer.h"
#include "common/output/job_data.h"
#include "proto/job/data.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/train.proto.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"
#include "tests/support/token_files.h"

namespace tlcoord::test {
namespace {

using Ids = std::vector<int32_t>;

// A job's training data, in bytes unless it is given a tokenizer.
class Data : public Scratch {
 public:
  Data() {
    job.set_output(path() / "out");
    job.mutable_data()->set_tokenizer("bytes");
    job.mutable_model()->set_config_json(
        R"({"vocab_size": 70000, "n_positions": 256, "n_embd": 8, "n_layer": 1, "n_head": 1})");
    plan.set_sequence_length(4);
  }

  std::unique_ptr<SampleSource> open(const std::vector<fs::path>& files) {
    job.mutable_data()->mutable_train()->Assign(files.begin(), files.end());
    const Notify notify = [this](const std::string& notice) {
      if (!notice.starts_with("warning: text is read as bytes")) notices += notice;
    };
    const JobData data(job, path() / "cache", notify, [](const std::string&) {});
    default_length = data.sequence_length({});
    return Corpus("data.train", data.admit().training(), data.cache())
        .open(plan.sequence_length(), {}, notify);
  }

  // Each sample's inputs and then its targets.
  std::vector<Ids> samples_of(const std::vector<fs::path>& files) {
    const std::unique_ptr<SampleSource> source = open(files);
    std::vector<Ids> samples(source->count());
    for (int64_t i = 0; i < source->count(); ++i) {
      const TokenSample sample = source->read(i);
      samples[i] = sample.inputs;
      samples[i].insert(samples[i].end(), sample.targets.begin(), sample.targets.end());
    }
    return samples;
  }
  std::vector<Ids> samples_in(const std::string& name, std::string_view bytes) {
    return samples_of({write(name, bytes)});
  }

  v1::Job job;
  v1::Plan plan;
  std::string notices;
  int default_length = 0;
};

}  // namespace

TEST_CASE("llm.c's and Megatron's files are found by their headers") {
  const bool is_wide = GENERATE(false, true);
  const Ids tokens = {9, 8, 7, is_wide ? 69'000 : 65'535, 5, 4, 3, 2, 1};
  const std::string bare = is_wide ? packed<uint32_t>(tokens) : packed<uint16_t>(tokens);
  Data data;
  const std::vector<Ids> expected = data.samples_in(is_wide ? "a.u32" : "a.u16", bare);
  REQUIRE(expected.size() == 2);
  CHECK(data.samples_in("llmc.bin", llmc_file(tokens, is_wide)) == expected);
  data.write("m/corpus.bin", bare);
  data.write("m/corpus.idx", megatron_index(4, 5, is_wide));
  for (const char* name : {"m/corpus.bin", "m/corpus.idx", "m/corpus", "m/*"})
    CHECK(data.samples_of({data / name}) == expected);
  CHECK(data.open({data / "m/corpus"})->fingerprint() == data.open({data / "llmc.bin"})->fingerprint());
  CHECK(data.notices.empty());

  CHECK_THROWS_WITH(data.samples_in("cut.bin", llmc_file(tokens, is_wide).substr(0, 1032)),
                    has("is complete"));
  CHECK_THROWS_WITH(data.samples_in("m/corpus.bin", bare + bare), has("belong together"));
  data.job.mutable_data()->set_format(v1::DATA_FORMAT_UINT16);
  CHECK_THROWS_WITH(data.open({data / "llmc.bin"}), has("is in llm.c's format"));
  data.job.mutable_data()->set_format(v1::DATA_FORMAT_MEGATRON);
  CHECK_THROWS_WITH(data.open({data / "llmc.bin"}), has("has no Megatron index"));
}

TEST_CASE("each line's text is a document, however the file was saved") {
  Data data;
  data.job.mutable_data()->set_tokenizer(golden("tokenizers/llama3.json"));
  const std::vector<Ids> expected =
      data.samples_of({data.write("1.txt", "The ranks meet,\n"), data.write("2.txt", "they agree: é")});
  CHECK(expected.at(0).at(0) == 1);
  const std::string first = R"({"text": "The ranks meet,\n", "id": 1})";
  const std::string second = R"({"prompt": null, "text": "they agree: \u00e9"})";
  CHECK(data.samples_in("a.jsonl", first + "\n" + second + "\n") == expected);
  CHECK(data.samples_in("b.jsonl", std::string(kByteOrderMark) + first + "\r\n\r\n \n" + second) == expected);
}

TEST_CASE("a .json file is read as records, and no other structured file is taken for text") {
  Data data;
  const std::string first = R"({"prompt": "a}", "completion": "b"})";
  const std::string second = "{\n \"prompt\": \"c\\\"\",\n \"completion\": \"d\"\n}";
  const std::vector<Ids> expected = data.samples_in("a.jsonl", first + "\n" + Json::parse(second).dump());
  CHECK(data.samples_in("lines.json", first + "\n" + second + "\n") == expected);
  CHECK(data.samples_in("array.json", "[\n" + first + ",\n" + second + "\n]\n") == expected);
  CHECK_THROWS_WITH(data.samples_in("cut.json", "[" + first + "," + second), has("cut.json"));
  for (const char* name : {"a.yaml", "a.xml"})
    CHECK_THROWS_WITH(data.samples_in(name, "prompt,completion\na,b\n"), has(name) && has("data.format"));
  data.job.mutable_data()->set_format(v1::DATA_FORMAT_TEXT);
  CHECK(data.samples_in("a.csv", "a,b\nc").at(0).at(1) == ',');
}

TEST_CASE("a line of endless brackets is refused before it is parsed") {
  Data data;
  CHECK_THROWS_WITH(data.samples_in("a.jsonl", "{\"text\": " + std::string(1 << 20, '[')),
                    has("a.jsonl:1") && has("nest"));
}

TEST_CASE("a text that spells its own start or end token does not get a second one") {
  Data data;
  data.plan.set_sequence_length(32);
  data.job.mutable_data()->set_tokenizer(golden("tokenizers/llama3.json"));
  const Json added = json_in(golden("tokenizers/llama3.json"))["added_tokens"];
  const std::string end = added[0]["content"];
  const std::string start = added[1]["content"];
  const auto example = [&](const std::string& prompt, const std::string& completion) {
    return data.samples_in("a.jsonl", Json{{"prompt", prompt}, {"completion", completion}}.dump());
  };
  CHECK(example(start + "a", "b") == example("a", "b"));
  CHECK(example("a", "b" + end) == example("a", "b"));
  data.plan.set_sequence_length(2);
  CHECK(data.samples_in("a.txt", start + "they agree" + end) == data.samples_in("b.txt", "they agree"));
}

TEST_CASE("a token that only tokenizer_config.json lists is one id") {
  Data data;
  data.plan.set_sequence_length(32);
  data.job.mutable_data()->set_tokenizer(data.copy(golden("tokenizers/qwen.json"), "tokenizer.json"));
  const std::string line = R"({"prompt": "a", "completion": "<|side|>b"})";
  const size_t spelt_out = data.samples_in("a.jsonl", line).at(0).size();
  const Json tokenizer = json_in(data / "tokenizer.json");
  int id = static_cast<int>(tokenizer["model"]["vocab"].size());
  for (const Json& token : tokenizer["added_tokens"]) id = std::max(id, token["id"].get<int>() + 1);
  data.write(
      "tokenizer_config.json",
      Json{{"added_tokens_decoder", {{std::to_string(id), {{"content", "<|side|>"}, {"special", true}}}}}}
          .dump());
  const Ids sample = data.samples_in("a.jsonl", line).at(0);
  CHECK(spelt_out > 6);
  CHECK(sample.size() == 6);
  CHECK(sample.at(1) == id);
}

TEST_CASE("a validation file is left out of a training glob, and refused if it is named outright") {
  Data data;
  const std::vector<Ids> expected = data.samples_in("texts/train.txt", "abcdefghi");
  data.job.mutable_data()->add_validation(data.write("texts/valid.txt", "jklmnopqr"));
  CHECK(data.samples_of({data / "texts/*.txt"}) == expected);
  CHECK_THAT(data.notices, has("valid.txt"));
  CHECK_THROWS_WITH(data.open({data / "texts/valid.txt"}), has("valid.txt") && has("data.validation"));
}

TEST_CASE("a bare file of ids is read in its own type, or refused as ambiguous") {
  Data data;
  Ids tokens;
  for (int64_t i = 0; i < 4000; ++i)
    tokens.push_back(static_cast<int32_t>(i * i * 7919 % 3001 / (1 + i % 7)));
  const std::vector<Ids> expected = data.samples_in("a.u16", packed<uint16_t>(tokens));
  CHECK((data.samples_in("a.bin", packed<uint16_t>(tokens)) == expected));
  CHECK((data.samples_in("a.bin", packed<int32_t>(tokens)) == expected));
  CHECK((data.samples_in("a.bin", packed<int64_t>(tokens)) == expected));
  std::string big_endian = packed<uint16_t>(tokens);
  for (size_t i = 0; i < big_endian.size(); i += 2) std::swap(big_endian[i], big_endian[i + 1]);
  for (const std::string& bytes : {packed<uint8_t>(tokens), packed<float>(tokens), big_endian})
    CHECK_THROWS_WITH(data.samples_in("a.bin", bytes), has("is ambiguous"));
}

TEST_CASE("a bad line is named by its number") {
  Data data;
  std::string good;
  while (good.size() < 1'500'000) good += "{\"text\": \"" + std::string(87, 'x') + "\"}\n\n";  // two chunks
  const auto with = [&](const std::string& line) { data.samples_in("a.jsonl", good + line + "\n" + good); };
  const std::string place = "a.jsonl:29705";
  CHECK_THROWS_WITH(with(R"({"text": "open)"), has(place) && has("one whole object on each line"));
  CHECK_THROWS_WITH(with(R"({"text": 5})"), has(place + ": 'text' must be a string"));
  CHECK_THROWS_WITH(with(R"({"body": ""})"), has(place) && has("this one has 'body'"));
  CHECK_THROWS_WITH(with("{\"text\": \"\xE9\"}"), has(place + ": this is not UTF-8"));
  CHECK_THROWS_WITH(with(R"({"prompt": "a", "completion": "b"})"), has(place) && has("cannot be mixed"));
}

TEST_CASE("an example counts only its completion, and a long one is cut and reported") {
  Data data;
  const char* lines = R"({"prompt": "ab", "completion": "c"}
{"prompt": "", "completion": "abc"}
{"prompt": "abc", "completion": "defg"}
{"prompt": "abcde", "completion": "f"})";
  CHECK(data.samples_in("a.jsonl", lines) ==
        std::vector<Ids>{{'a', 'b', -1, 'c'}, {'a', 'b', 'b', 'c'}, {'a', 'b', 'c', 'd', -1, -1, 'd', 'e'}});
  CHECK_THAT(data.notices,
             has("of 4 examples") && has("cuts 1 and leaves out 1") && has("the longest needs 6"));
  CHECK(data.default_length == 6);
  CHECK_THROWS_WITH(data.samples_in("b.jsonl", R"({"prompt": "abcde", "completion": "f"})"),
                    has("every prompt"));
  CHECK(data.open({data.write("c.jsonl", R"({"prompt": "a", "completion": "bc"})")})->fingerprint() !=
        data.open({data.write("d.jsonl", R"({"prompt": "ab", "completion": "c"})")})->fingerprint());

  data.job.mutable_data()->set_tokenizer(golden("tokenizers/llama3.json"));
  const Ids sample = data.samples_in("e.jsonl", R"({"prompt": "a", "completion": "b"})").at(0);
  CHECK(sample == Ids{1, sample[1], sample[2], -1, sample[2], 0});
}

TEST_CASE("a completion continues its prompt, with no space mark of its own") {
  for (const char* style : {"tokenizers/llama2.json", "tokenizers/mistral.json"}) {
    Data data;
    data.plan.set_sequence_length(32);
    data.job.mutable_data()->set_tokenizer(golden(style));
    const auto inputs = [&](const char* name, const char* line) {
      Ids sample = data.samples_in(name, line).at(0);
      sample.resize(sample.size() / 2);
      return sample;
    };
    CHECK(inputs("a.jsonl", R"({"prompt": "x=", "completion": " 42"})") ==
          inputs("b.jsonl", R"({"prompt": "", "completion": "x= 42"})"));
    CHECK(inputs("c.jsonl", R"({"prompt": "x=", "completion": "42"})") ==
          inputs("d.jsonl", R"({"prompt": "", "completion": "x=42"})"));
  }
}

TEST_CASE("a prepared file does not depend on the threads") {
  const Scratch scratch;
  const fs::path path = golden("tokenizers/llama2.json");
  const TokenizerFile tokenizer = parse_tokenizer(path, read_tokenizer_files(path), "{}");
  std::string text;
  for (int i = 0; text.size() < 3'300'000; ++i)
    text += fmt::format("line {}: they agree, two word\n", i % 977);
  const auto prepared = [&](int threads) {
    File out = File::create(scratch / "out");
    write_prepared({{{scratch.write("a", text)}, {scratch.write("b", "end")}}, &tokenizer, threads}, out);
    return contents(out.path());
  };
  CHECK((prepared(1) == prepared(3)));
}

TEST_CASE("version 1 of the prepared format opens") {
  Data data;
  const fs::path folder = source_path("tests/fixtures/tokens-v1");
  CHECK(data.samples_of({folder / "examples.tokens"}) == data.samples_of({folder / "examples.jsonl"}));
  std::string later = contents(folder / "examples.tokens");
  later[8] = 3;
  CHECK_THROWS_WITH(data.samples_in("later", later), has("format version 3") && has("upgrade"));
}

}  // namespace tlcoord::test
