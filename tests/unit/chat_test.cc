#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "common/base/text.h"
#include "common/output/job_data.h"
#include "common/output/model_files.h"
#include "common/tokenizer/decode.h"
#include "proto/job/data.proto.h"
#include "proto/job/model.proto.h"
#include "tests/support/catch.h"
#include "tests/support/chats.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

using Ids = std::vector<int32_t>;
using Texts = std::vector<std::string>;

class Chats : public Scratch {
 public:
  explicit Chats(const std::string& style) {
    job.set_output(path() / "out");
    job.mutable_data()->set_tokenizer(write_chat_tokenizer(*this, style));
    job.mutable_model()->set_config_json(
        R"({"vocab_size": 1000, "n_positions": 4096, "n_embd": 8, "n_layer": 1, "n_head": 1})");
  }

  void use_template(const std::string& text) {
    job.mutable_data()->set_chat_template(write("own.jinja", text));
  }

  std::vector<TokenSample> samples_of(const fs::path& file) {
    job.mutable_data()->clear_train();
    job.mutable_data()->add_train(file);
    notices.clear();
    const Notify notify = [this](const std::string& notice) { notices += notice; };
    const JobData data(job, path() / "cache", notify, [](const std::string&) {});
    const v1::Inputs inputs = data.admit();
    const auto source =
        Corpus("data.train", inputs.training(), data.cache()).open(data.sequence_length({}), {}, notify);
    fingerprint = source->fingerprint();
    std::vector<TokenSample> samples;
    for (int64_t index = 0; index < source->count(); ++index) {
      samples.push_back(source->read(index));
      REQUIRE(source->tokens(index) == std::ssize(samples.back().inputs));
    }
    return samples;
  }

  // Each sample as text, with its counted tokens in brackets and " // " between its sequences.
  Texts shown(const std::string& lines) { return shown_from(write("a.jsonl", lines)); }
  Texts shown_from(const fs::path& file) {
    const TokenizerFile tokenizer = parse_tokenizer("tokenizer.json", tokenizer_files_of(job), "{}");
    Texts texts;
    for (const TokenSample& sample : samples_of(file)) {
      std::string text;
      size_t at = 0;
      for (const int32_t length : sample.lengths) {
        text += (at == 0 ? "" : " // ") + text_of_token(tokenizer, sample.inputs[at]);
        for (const size_t end = at + length; at < end; ++at) {
          const bool counts = sample.targets[at] >= 0;
          REQUIRE((counts || at + 1 < end));
          const std::string token =
              text_of_token(tokenizer, counts ? sample.targets[at] : sample.inputs[at + 1]);
          text += counts ? "⟦" + token + "⟧" : token;
        }
      }
      texts.push_back(replace_all(text, "⟧⟦", ""));
    }
    return texts;
  }

  v1::Job job;
  std::string notices;
  uint64_t fingerprint = 0;
};

// Short, and it renders every role.
constexpr const char* kPlain =
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}";

// For each run of counted tokens: its sequence up to the run's end, and where the run starts.
Json turns_of(const TokenSample& sample) {
  Json turns = Json::array();
  int64_t begin = 0;
  for (const int32_t length : sample.lengths) {
    for (int64_t at = begin, first = begin; at < begin + length; ++at) {
      if (sample.targets[at] < 0) {
        first = at + 1;
      } else if (at + 1 < begin + length && sample.targets[at + 1] >= 0) {
        REQUIRE(sample.targets[at] == sample.inputs[at + 1]);
      } else {
        Ids tokens(sample.inputs.begin() + begin, sample.inputs.begin() + at + 1);
        tokens.push_back(sample.targets[at]);
        turns.push_back({tokens, first + 1 - begin});
      }
    }
    begin += length;
  }
  return turns;
}

}  // namespace

TEST_CASE("a chat's tokens and mask are those of apply_chat_template") {
  const std::string style = GENERATE("llama3", "qwen2_5", "qwen3", "mistral", "gemma3", "phi3");
  CAPTURE(style);
  const Json expected = json_in(golden("chats.json")).at(style);
  Texts lines = split(contents(source_path("tests/chats/chats.jsonl")), '\n');
  lines.resize(expected["turns"].size());  // the last has tools, which not all templates take
  Chats chats(style);
  chats.job.mutable_data()->set_chat_date(expected["date"]);
  const std::vector<TokenSample> samples = chats.samples_of(chats.write("a.jsonl", join(lines, "\n")));
  REQUIRE(samples.size() == lines.size());
  for (size_t i = 0; i < samples.size(); ++i) CHECK(turns_of(samples[i]) == expected["turns"][i]);
  CHECK(samples[1].lengths.size() == (style == "qwen3" ? 3 : 1));
}

TEST_CASE("every form of a chat gives the same sample") {
  Chats chats("mistral");
  chats.use_template(kPlain);
  const Texts same = chats.shown(R"(
{"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\n\nI"}, {"role": "assistant", "content": "A", "tool_calls": null}], "prompt": "Q"}
{"system": "S", "conversations": [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A", "weight": null}]}
{"system": "S", "instruction": "Q", "input": "I", "output": "A"}
{"system": "S", "instruction": "Q\n\nI", "input": "", "output": "A"}
{"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\n\nI"}], "completion": [{"role": "assistant", "content": "A"}]}
{"system": "S", "messages": "[{\"role\": \"User\", \"content\": [{\"type\": \"text\", \"text\": \"Q\\n\\nI\"}]}, {\"role\": \"model\", \"content\": \"A\"}]"}
{"system": "S", "messages": "[{'role': 'user', 'content': 'Q\\n\\nI'}, {'role': 'assistant', 'content': 'A'}]"})");
  CHECK(same == Texts(7, " s:S</s>u:Q\n\nI</s>a:⟦A</s>⟧"));
  CHECK(chats.notices.empty());
}

TEST_CASE("loss_on, weights and a prompt of turns choose the answers that count") {
  Chats chats("qwen3");
  chats.use_template(replace_all(kPlain, "eos_token", "'<s>'"));
  Json weighted = turns({"1", "2", "3", "4", "5", "6"});
  weighted[5]["weight"] = 0;
  const std::string lines =
      Json{{"messages", weighted}}.dump() + "\n" +
      Json{{"prompt", turns({"1", "2", "3"})}, {"completion", {turns({"", "4"})[1]}}}.dump() + "\n" +
      R"({"instruction": "3", "output": "4", "history": [["1", "2"]]})";
  CHECK(chats.shown(lines) ==
        Texts{"u:1<s>a:⟦2<s>⟧u:3<s>a:⟦4<s>⟧", "u:1<s>a:2<s>u:3<s>a:⟦4<s>⟧", "u:1<s>a:⟦2<s>⟧u:3<s>a:⟦4<s>⟧"});
  const uint64_t of_assistant = chats.fingerprint;
  chats.job.mutable_data()->set_loss_on(v1::LOSS_ON_LAST);
  CHECK(chats.shown_from(chats / "a.jsonl") == Texts(3, "u:1<s>a:2<s>u:3<s>a:⟦4<s>⟧"));
  CHECK(chats.fingerprint != of_assistant);
  chats.job.mutable_data()->set_loss_on(v1::LOSS_ON_ALL);
  CHECK(chats.shown_from(chats / "a.jsonl").at(0) == "u⟦:1<s>a:2<s>u:3<s>a:4<s>u:5<s>a:6<s>⟧");
  CHECK_THROWS_WITH(chats.shown(R"({"prompt": "a", "completion": "b"})"),
                    has("data.loss_on") && has("no chats"));
}

TEST_CASE("a long chat is cut in each of its sequences, and one that keeps no answer is left out") {
  Chats chats("qwen3");
  chats.use_template(
      "{% for m in messages %}{{ m.content }}{{ '!' if loop.last and m.role == 'assistant' }}<s>{% endfor "
      "%}");
  const std::string lines = chat_line({"111111111", "2"}) + chat_line({"1", "2", "3", "444", "5", "6"}) +
                            R"({"prompt": "7", "completion": "8"})";
  CHECK(chats.shown(lines).at(1) == "1<s>⟦2!<s>⟧ // 1<s>2<s>3<s>⟦444!<s>⟧ // 1<s>2<s>3<s>444<s>5<s>⟦6!<s>⟧");
  chats.job.mutable_data()->set_sequence_length(7);
  CHECK(chats.shown(lines) == Texts{"1<s>⟦2!<s>⟧ // 1<s>2<s>3<s>⟦44⟧", "7⟦8<|im_end|>⟧"});
  CHECK_THAT(chats.notices, has("cuts 1 and leaves out 1") && has("the longest needs 14"));
  chats.use_template("{% for m in messages %}{{ m.content }}<s>{% endfor %}");
  chats.job.mutable_data()->set_sequence_length(5);
  CHECK(chats.shown(lines).at(0) == "1<s>⟦2<s>⟧");
}

TEST_CASE("a tool call's arguments may be JSON text, and keep the order of their keys") {
  Chats chats("qwen2_5");
  const Texts same = chats.shown(R"(
{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"z": 1, "a": "<"}}}]}]}
{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"z\":1,\"a\":\"<\"}"}}]}]}
{"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"z\": 1, \"a\": \"<\"}}"}]})");
  CHECK_THAT(same.at(0), has(R"(assistant
⟦<tool_call>f {"z": 1, "a": "<"}</tool_call><|im_end|>⟧)"));
  CHECK(same == Texts(3, same[0]));
}

TEST_CASE("a bad chat is named by its line") {
  Chats chats("phi3");
  const std::string question = R"({"role": "user", "content": "Q"})";
  const std::string answer = R"({"role": "assistant", "content": "A"})";
  const auto chat = [](const Texts& messages, const std::string& more = "") {
    return "{\"messages\": [" + join(messages, ",") + "]" + more + "}";
  };
  const std::map<std::string, std::string> problems = {
      {chat({}), "has no messages"},
      {chat({question}), "no assistant's answer"},
      {chat({question, R"({"role": "assistant"})"}), "message 2 has no 'content'"},
      {chat({question, R"({"role": "assistant", "content": 7})"}), "must be a string"},
      {chat({question, R"({"role": "asistant", "content": "A"})"}), "has no role 'asistant'"},
      {chat({R"({"role": "user", "content": [{"type": "image"}]})", answer}), "only text"},
      {chat({question, R"({"role": "tool", "content": "T"})", answer}), "messages of the role 'tool'"},
      {chat({question, answer}, R"(, "tools": [{"name": "f"}])"), "does not render this chat's 'tools'"},
      {R"({"instruction": "Q", "response": "A"})", "no 'output'"},
      {R"({"question": "Q", "answer": "A"})", "this one has 'answer', 'question'"},
      {R"({"text": "T"})", "cannot be mixed"}};
  for (const auto& [line, problem] : problems)
    CHECK_THROWS_WITH(chats.shown(chat_line({"Q", "A"}) + "\n" + line), has("a.jsonl:3") && has(problem));
}

TEST_CASE("a template that would train on the wrong tokens is refused") {
  Chats chats("mistral");
  const auto with = [&](const std::string& text) {
    chats.use_template(text);
    chats.shown(chat_line({"Q", "A"}));
  };
  CHECK_THROWS_WITH(with("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"),
                    has("own.jinja ends an answer with '<|im_end|>', which is no special token"));
  CHECK_THROWS_WITH(with("{% for m in messages %}<s>{{ m.content }}{% endfor %}"),
                    has("no end-of-turn token"));
  CHECK_THROWS_WITH(with("{% for m in messages %}{{ '>' if loop.last }}{{ m.content }}</s>{% endfor %}"),
                    has("in another way once that answer is added"));
  CHECK_THROWS_WITH(with("chatml"), has("does not render an answer"));
  CHECK_THROWS_WITH(with("\n{% if %}"), has("own.jinja has an error in its line 2"));

  chats.job.mutable_data()->clear_chat_template();
  CHECK_THROWS_WITH(
      chats.shown(
          R"({"messages": [{"role": "assistant", "content": "A"}, {"role": "assistant", "content": "A"}]})"),
      has("a.jsonl:1") && has("The roles must take turns."));
  fs::remove(chats / "tokenizer/chat_template.jinja");
  CHECK_THROWS_WITH(chats.shown(chat_line({"Q", "A"})),
                    has("has no chat template") && has("data.chat_template"));
}

TEST_CASE("a template has bounded time and memory, and no way out of its sandbox") {
  Chats chats("mistral");
  const auto with = [&](const std::string& text) {
    chats.use_template(text + kPlain);
    chats.shown(chat_line({"Q", "A"}));
  };
  CHECK_THROWS_WITH(with("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
                    has("a.jsonl:1") && has("takes too long"));
  CHECK_THROWS_WITH(with("{{ messages[0].content * 2000000000 }}"), has("over 1 GiB of memory"));
  CHECK_THROWS_WITH(with("{{ messages[0].content * 5000000 }}"), has("over 4,194,304 characters"));
  CHECK_THROWS_WITH(with("{{ messages.__class__.__name__ }}"), has("unsafe"));
  CHECK_THROWS_WITH(with("{{ messages.pop() }}"), has("unsafe"));
  CHECK_THROWS_WITH(with("{% include 'own.jinja' %}"), has("cannot render"));
}

TEST_CASE("the template may lie in tokenizer_config.json, and chats with tools take its tool_use") {
  Chats chats("mistral");
  fs::remove(chats / "tokenizer/chat_template.jinja");
  const Json templates = {{{"name", "default"}, {"template", kPlain}},
                          {{"name", "tool_use"}, {"template", std::string("{{ tools[0].name }}") + kPlain}}};
  chats.write("tokenizer/tokenizer_config.json",
              Json{{"eos_token", {{"content", "</s>"}}}, {"chat_template", templates}}.dump());
  CHECK(chats.shown(chat_line({"Q", "A"}) +
                    Json{{"messages", turns({"Q", "A"})}, {"tools", R"([{"name": "F"}])"}}.dump()) ==
        Texts{" u:Q</s>a:⟦A</s>⟧", " Fu:Q</s>a:⟦A</s>⟧"});
}

TEST_CASE("an adapter's template goes before its base model's") {
  Chats chats("mistral");
  chats.job.mutable_model()->set_adapter(chats.write("adapter/chat_template.jinja", kPlain).parent_path());
  CHECK(chats.shown(chat_line({"Q", "A"})) == Texts{" u:Q</s>a:⟦A</s>⟧"});
}

TEST_CASE("a row with text beside its chat is a document, with a warning") {
  Chats chats("qwen3");
  chats.job.mutable_data()->set_sequence_length(2);
  CHECK(chats.shown(R"({"instruction": "Q", "output": "A", "text": "12"})") == Texts{"1⟦2<|im_end|>⟧"});
  CHECK_THAT(chats.notices, has("a.jsonl:1 has 'text' as well as 'instruction'"));
}

TEST_CASE("data.chat_date must be a real day") {
  CHECK(small_job({"data.chat_date=2024-02-29"}).data().chat_date() == "2024-02-29");
  for (const std::string date : {"2025-02-29", "26 Jul 2024", "2025-7-4", "0000-01-01"})
    CHECK_THROWS_WITH(small_job({"data.chat_date=" + date}), has("YYYY-MM-DD"));
}

TEST_CASE("version 2 of the prepared format opens, and only with its own template and loss_on") {
  Chats chats("qwen3");
  const fs::path folder = source_path("tests/fixtures/tokens-v2");
  chats.job.mutable_data()->set_chat_template(folder / "template.jinja");
  CHECK(chats.shown_from(folder / "chats.tokens") == chats.shown_from(folder / "chats.jsonl"));

  const std::string whole = contents(folder / "chats.tokens");
  CHECK_THROWS_WITH(chats.samples_of(chats.write("cut", whole.substr(0, whole.size() - 8))),
                    has("not what its header says"));
  flip_bit(chats.write("flipped", whole), std::ssize(whole) - 26);
  CHECK_THROWS_WITH(chats.samples_of(chats / "flipped"), has("are damaged"));
  chats.job.mutable_data()->set_loss_on(v1::LOSS_ON_LAST);
  CHECK_THROWS_WITH(chats.samples_of(folder / "chats.tokens"), has("--loss-on assistant"));
  chats.use_template(kPlain);
  CHECK_THROWS_WITH(chats.samples_of(folder / "chats.tokens"), has("another chat template"));
}

}  // namespace tlcoord::test
