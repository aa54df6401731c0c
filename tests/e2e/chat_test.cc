#include <csignal>
#include <fstream>
#include <string>

#include "common/base/text.h"
#include "tests/support/catch.h"
#include "tests/support/chats.h"
#include "tests/support/programs.h"

namespace tlcoord::test {
namespace {

// Trains a small model on chats, with a template whose end-of-turn token is not the tokenizer's EOS.
class ChatJob : public JobFolder {
 public:
  explicit ChatJob(const std::string& style) {
    const fs::path tokenizer = write_chat_tokenizer(*this, style);
    write("chats.jsonl", chat_line({"Do the ranks agree?", "They agree."}) +
                             chat_line({"Count.", "1, 2, 3", "More?", "No"}));
    const Json config = {{"model_type", "llama"},   {"vocab_size", 496},      {"hidden_size", 32},
                         {"intermediate_size", 64}, {"num_hidden_layers", 2}, {"num_attention_heads", 2}};
    write("job.json",
          Json{{"output", "out"},
               {"resources", {{"threads_per_rank", 1}}},
               {"model", {{"config", config}}},
               {"data", {{"train", "chats.jsonl"}, {"tokenizer", tokenizer}, {"shuffle", false}}},
               {"train", {{"steps", 4}, {"global_batch_size", 2}, {"optimizer", {{"lr", 0.005}}}}}}
              .dump(1));
  }
};

// Their dates differ at any time.
const Environment kEast = {{"TZ", "EAST-14"}};
const Environment kWest = {{"TZ", "WEST+12"}};

}  // namespace

TEST_CASE("a model trained on chats answers them and stops, with the job's template in its export") {
  const ChatJob job("llama3");
  job.write("tokenizer/chat_template.jinja", "the template that the job replaces");
  job.write("tokenizer/additional_chat_templates/tool_use.jinja", "and another");
  const Words own = {"data.chat_template=" + chat_template("llama3").string(), "train.steps=120"};
  job.run(own, {}, kEast);
  const fs::path model = job.output() / "model";
  CHECK(contents(model / "chat_template.jinja") == contents(chat_template("llama3")));
  CHECK(!fs::exists(model / "additional_chat_templates"));
  const Json last_answer = json_in(golden("chats.json"))["llama3"]["turns"][0][0][0];
  CHECK(json_in(model / "config.json")["eos_token_id"].back() == last_answer.back());

  // The export's own template renders these, with the date of the run.
  job.write("prompts.jsonl", R"({"prompt": "Beside it", )" + chat_line({"Do the ranks agree?"}).substr(1) +
                                 "\n" + chat_line({"Count.", "1, 2, 3", "More?", "Left out"}) +
                                 R"({"tokens": [1]})");
  const Words generate = {"task=generate", "generate.prompts=prompts.jsonl", "data.tokenizer=auto",
                          "data.sequence_length=256"};
  CHECK_THAT(job.run(generate, {}, kWest).err, has("prompts.jsonl:3 ends with an answer"));
  const std::vector<Json> completions = json_lines(job.output() / "completions.jsonl");
  REQUIRE(completions.size() == 3);
  CHECK(completions[0]["text"] == "They agree.");
  CHECK(completions[1]["text"] == "No");

  // A model that does not list the token stops on it all the same.
  Json config = json_in(model / "config.json");
  config["eos_token_id"] = 2;
  job.write(job.copy(model, "unlisted") / "config.json", config.dump());
  job.write("generate.yaml",
            "{task: generate, output: other, model: {path: unlisted}, generate: {prompts: prompts.jsonl}}");
  REQUIRE(tlcoord({"run", job / "generate.yaml"}, kEast).code == 0);
  CHECK(json_lines(job / "other/completions.jsonl").at(0) == completions[0]);
  CHECK_THAT(tlcoord({"run", job / "generate.yaml"}, kWest).err, has("already holds 3 of 3"));

  job.write("prompts.csv", "instruction,output\nDo the ranks agree?,Left out\n");
  job.run(generate + Words{"generate.prompts=prompts.csv"}, {"--fresh"});
  CHECK(json_lines(job.output() / "completions.jsonl") == std::vector{completions[0]});

  job.write("prompts.jsonl", "\n\n" + chat_line({std::string(600, '7')}));
  CHECK_THAT(job.try_run(generate, {"--fresh"}).err, has("prompts.jsonl:3: this prompt has"));
}

TEST_CASE("a run on chats keeps its date when it resumes on another day") {
  const ChatJob job("llama3");
  job.run({}, {}, kEast);
  CHECK_THAT(contents(job.output() / "job.yaml"), has("chat_date:"));
  job.run({"train.steps=6"}, {}, kWest);
  CHECK(job.last_step() == 6);
  CHECK_THAT(job.try_run({"train.steps=8", "data.chat_date=2001-01-01"}).err, has("other data"));
}

TEST_CASE("ranks make the cache of chats again after a failure") {
  const ChatJob job("qwen3");
  const ChatJob undisturbed("qwen3");
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const Words settings = layout(
      2, 1, 1,
      {"data.loss_on=last", "data.chat_template=" + job.copy(chat_template("qwen3"), "own.jinja").string()});
  const std::string id = cluster.submit(job, settings + Words{kEndless});
  const Json status = cluster.running(id);
  require_more_steps(job);
  fs::remove_all(job.output() / "cache");
  fs::remove(job / "own.jinja");
  kill(status["ranks"][0]["pid"], SIGKILL);
  cluster.running(id, 1);
  require_more_steps(job);
  cluster.call({"cancel", id});
  cluster.finish(id);
  CHECK_THAT(cluster.call({"logs", id}).out, has("since its cache is gone"));

  job.copy(chat_template("qwen3"), "own.jinja");
  undisturbed.run(settings + Words{"train.steps=" + std::to_string(job.last_step())});
  check_same_curve(job.metrics(), undisturbed.metrics(), 0);
}

TEST_CASE("a slow template can be interrupted between chats, and its process ends", "[light]") {
  const Scratch scratch;
  const fs::path tokenizer = write_chat_tokenizer(scratch, "qwen3");
  scratch.write("tokenizer/chat_template.jinja",
                "{% for a in range(9) %}{% for b in range(99999) %}{% endfor %}{% endfor %}" +
                    contents(chat_template("qwen3")));
  std::string lines;
  while (lines.size() < 1'000'000) lines += chat_line({"Q", "A"});
  Process process("tlcoord", {"tokenize", scratch.write("a.jsonl", lines), "--tokenizer", tokenizer, "-o",
                              scratch / "out", "--threads", "1"});
  pid_t helper = 0;
  eventually("Python starts", [&] {
    std::ifstream(fmt::format("/proc/{0}/task/{0}/children", process.pid())) >> helper;
    return helper != 0;
  });
  const int signal = GENERATE(SIGINT, SIGKILL);
  process.signal(signal);
  CHECK((process.wait().err.find("stopped by SIGINT") != std::string::npos) == (signal == SIGINT));
  eventually("Python ends", [&] { return !is_alive(helper); });
}

TEST_CASE("'tlcoord preview' shows the sizes, and samples with their counted tokens", "[light]") {
  const ChatJob job("qwen3");
  job.write("chats.jsonl", chat_line({"1", "2", "3", "4\x1B[2J"}) + chat_line({"5", "6"}));
  const Result result = tlcoord(job.command("preview", {}, {"--samples", "1"}));
  CHECK_THAT(result.out, has("data.train  2 samples") && has("4 steps of 2 samples") &&
                             has("in 2 sequences") && !has("Sample 2"));
  CHECK_THAT(result.out, has("  | 1<|im_end|>\n  | <|im_start|>assistant\n  | ⟦<think>\n  | \n  | </think>\n "
                             " | \n  | 2<|im_end|>⟧\n\n"));
  CHECK_THAT(result.out, has("  | 2<|im_end|>\n") && !has("\x1B"));
  CHECK(!fs::exists(job.output()));

  job.write("a.txt", "abcdefg");
  CHECK_THAT(
      tlcoord(job.command("preview", {"data.train=a.txt", "data.tokenizer=bytes", "data.sequence_length=3"}))
          .out,
      has("2 samples  6 tokens") && has("  | a⟦bcd⟧\n") && has("  | d⟦efg⟧\n"));
  CHECK_THAT(tlcoord(JobFolder().command("preview", {})).out, has("Sample 3") && has("⟦"));
  CHECK_THAT(tlcoord(job.command("preview", {"task=collectives"})).err, has("no samples to show"));
}

}  // namespace tlcoord::test
