// Whole jobs against what PyTorch and Transformers computed (tests/peers/make_goldens.py).

#include <cmath>

#include "common/base/text.h"
#include "tests/support/catch.h"
#include "tests/support/programs.h"

namespace tlcoord::test {
namespace {

constexpr double kTolerance = 1e-5;

void check_against_golden(const std::string& name, const Words& overrides, const Words& flags = {}) {
  INFO(name << " with " << join(overrides, " "));
  const JobFolder job(name);
  job.run(overrides, flags);
  check_same_curve(job.metrics(), golden_metrics(name), kTolerance);
}

}  // namespace

// The model has 5 layers and a vocabulary of 257, and the batch is 10, so most of these split unevenly.
TEST_CASE("loss and gradient norm match PyTorch under every layout") {
  for (const Words& each :
       {layout(1, 1, 1), layout(2, 1, 1), layout(3, 1, 1), layout(1, 2, 1), layout(1, 4, 1), layout(1, 1, 2),
        layout(1, 1, 3), layout(1, 1, 5), layout(3, 1, 2)}) {
    check_against_golden("base", each);
  }
  check_against_golden("base", layout(2, 2, 2), {"--workers", "3"});
}

TEST_CASE("schedule, micro-batches and buckets do not change the result") {
  check_against_golden("base", {"train.micro_batch_size=3"});
  check_against_golden("base", layout(1, 1, 3, {"parallel.schedule=gpipe", "train.micro_batch_size=4"}));
  check_against_golden("base",
                       layout(3, 1, 2, {"train.micro_batch_size=3", "communication.bucket_size=4KiB"}));
  check_against_golden(
      "base",
      layout(2, 2, 2, {"communication={overlap: false, bucket_size: 8KiB}", "parallel.schedule=gpipe"}));
}

TEST_CASE("clipping uses one global norm, with replicated and tied weights counted once") {
  for (const Words& each : {layout(1, 1, 1), layout(1, 2, 1), layout(1, 1, 2), layout(2, 2, 2)})
    check_against_golden("clipped", each);
}

TEST_CASE("the optimizer's settings and the linear schedule match PyTorch") {
  for (const Words& each : {layout(1, 1, 1), layout(3, 2, 1)}) check_against_golden("unclipped", each);
}

TEST_CASE("an untied model in sharded fp16 files matches PyTorch") {
  for (const Words& each : {layout(1, 1, 1), layout(2, 2, 2)}) check_against_golden("untied", each);
}

TEST_CASE("each family matches Transformers, and so does its export") {
  for (const std::string& family : kGoldenFamilies) {
    INFO(family);
    check_against_golden(family, {"train.micro_batch_size=4"});
    const JobFolder job(family);
    job.run(layout(2, 2, 2, {"export.dtype=fp32"}));
    check_same_curve(job.metrics(), golden_metrics(family), kTolerance);
    job.run({"task=evaluate", "model.path=out/model"});
    CHECK_THAT(json_in(job.output() / "evaluation.json")["loss"].get<double>(),
               near(golden_metrics(family).back()["validation_loss"], kTolerance));
  }
}

TEST_CASE("prompts with completions match Transformers under every layout") {
  for (const Words& each : {layout(1, 1, 1), layout(1, 1, 1, {"train.micro_batch_size=3"}), layout(3, 1, 3),
                            layout(2, 2, 2, {"train.micro_batch_size=2"})}) {
    check_against_golden("examples", each);
  }
}

TEST_CASE("examples of very different lengths give one curve, however they are grouped") {
  const auto curve = [](Words overrides) {
    const JobFolder job("examples");
    std::string lines;
    for (int i = 0; i < 23; ++i)
      lines +=
          Json{{"prompt", "p"}, {"completion", std::string(i % 11 == 0 ? 60 : 1 + i % 3, '~')}}.dump() + "\n";
    for (const char* name : {"uneven.jsonl", "held_out.jsonl"}) job.write(name, lines);
    overrides.insert(overrides.end(), {"data.train=uneven.jsonl", "data.validation=held_out.jsonl",
                                       "data.sequence_length=64", "train.global_batch_size=12"});
    job.run(overrides);
    return job.metrics();
  };
  check_same_curve(curve(layout(2, 2, 1)), curve(layout(1, 1, 2)), kTolerance);
}

TEST_CASE("a Llama resumes under another layout, and from random weights does not depend on it") {
  const JobFolder job("qwen3");
  job.run(layout(1, 2, 3, {"train.steps=4"}));
  job.run(layout(2, 1, 1));
  check_same_curve(job.metrics(), golden_metrics("qwen3"), kTolerance);

  const auto curve = [](const Words& overrides) {
    const JobFolder fresh("qwen3");
    Words all = overrides;
    all.push_back("model={config: " + json_in(golden("qwen3/config.json")).dump() + "}");
    fresh.run(all);
    return fresh.metrics();
  };
  check_same_curve(curve(layout(1, 2, 2)), curve({}), kTolerance);
}

TEST_CASE("a multimodal Gemma 3 trains, resumes and exports as its language model") {
  const JobFolder job("gemma3_vision");
  CHECK_THAT(job.run({"train.steps=4"}).err, has("no vision tower"));
  job.run(layout(1, 2, 3));
  check_same_curve(job.metrics(), golden_metrics("gemma3_vision"), kTolerance);
  CHECK(json_in(job.output() / "model/config.json")["model_type"] == "gemma3_text");
}

TEST_CASE("evaluation matches Transformers under every layout, with memory for the weights alone") {
  for (const char* name : {"base", "qwen2", "examples"}) {
    const Json expected = golden_case("training.json", name)["evaluation"];
    for (Words each : {layout(1, 1, 1), layout(2, 2, 2), layout(3, 1, 3, {"train.micro_batch_size=1"})}) {
      INFO(name << " with " << each[0]);
      const JobFolder job(name);
      each.emplace_back("task=evaluate");
      CHECK_THAT(job.run(each).out, has("perplexity"));
      const Json result = json_in(job.output() / "evaluation.json");
      CHECK_THAT(result["loss"].get<double>(), near(expected["loss"], 1e-6));
      CHECK_THAT(result["perplexity"].get<double>(),
                 near(std::exp(expected["loss"].get<double>()), kTolerance));
      CHECK(result["tokens"] == expected["tokens"]);
    }
  }
  const JobFolder job;
  const auto memory = [&](const Words& overrides) {
    return Json::parse(tlcoord(job.command("plan", overrides, {"--json"})).out)["ranks"][0]["memory"];
  };
  const Json evaluating = memory({"task=evaluate", "train.micro_batch_size=10"});
  CHECK((evaluating["gradients"] == 0 && evaluating["optimizer"] == 0 && evaluating["host"] == 0));
  CHECK(evaluating["activations"] < memory({})["activations"]);
}

TEST_CASE("bf16 follows PyTorch's fp32 curve to its own rounding, and resumes bit for bit") {
  const JobFolder job;
  job.run({"precision=bf16"});
  check_same_curve(job.metrics(), golden_metrics("base"), kBf16Tolerance);
  CHECK_THAT(job.metrics()[0]["grad_norm"].get<double>(),
             !near(golden_metrics("base")[0]["grad_norm"], kTolerance));

  const JobFolder whole;
  whole.run(layout(2, 2, 2, {"precision=bf16"}));
  check_same_curve(whole.metrics(), golden_metrics("base"), kBf16Tolerance);
  const JobFolder resumed;
  resumed.run(layout(2, 2, 2, {"precision=bf16", "train.steps=4"}));
  resumed.run(layout(2, 2, 2, {"precision=bf16"}));
  CHECK((resumed.weights() == whole.weights()));
  CHECK_THAT(resumed.run({"train.steps=11"}).err, has("was trained in bf16 and this job runs in fp32"));
}

TEST_CASE("random weights and shuffled samples depend on the seed and not on the layout") {
  const auto curve = [](Words overrides, int seed) {
    const JobFolder job;
    overrides.insert(overrides.end(),
                     {"model={config: {vocab_size: 257, n_positions: 12, n_embd: 24, n_layer: 3, n_head: 2}}",
                      "data.shuffle=true", "train.optimizer.lr=1e-3", fmt::format("train.seed={}", seed)});
    job.run(overrides);
    return job.metrics();
  };
  const std::vector<Json> alone = curve({}, 1);
  check_same_curve(curve(layout(2, 2, 2), 1), alone, kTolerance);
  CHECK(curve({}, 2)[0]["loss"] != alone[0]["loss"]);
}

TEST_CASE("the number of threads does not change a bit") {
  using Case = std::pair<int, std::string>;
  const Case many = GENERATE(Case{3, "fp32"}, Case{9, "fp32"}, Case{9, "bf16"});
  const auto weights = [&](int threads) {
    const JobFolder job;
    job.run({"model={config: {vocab_size: 2000, n_positions: 64, n_embd: 192, n_layer: 1, n_head: 3}}",
             "data.sequence_length=64", "train.steps=2", "precision=" + many.second,
             fmt::format("resources.threads_per_rank={}", threads)});
    return job.weights();
  };
  CHECK((weights(1) == weights(many.first)));
}

TEST_CASE("an export under tp has the true vocabulary and gives the loss that training ended with") {
  const JobFolder trained;
  trained.run(layout(1, 2, 2, {"train.validate_every=4"}));
  for (const Json& line : trained.metrics())
    CHECK(line.contains("validation_loss") == (line["step"] == 4 || line["step"] == 8 || line["step"] == 10));
  CHECK_THAT(trained.weights(), has(R"("shape":[257,16])") && !has("lm_head"));

  const JobFolder reloaded;
  reloaded.run(
      {"model.path=" + (trained.output() / "model").string(), "train.steps=1", "train.optimizer={lr: 0}"});
  CHECK_THAT(reloaded.metrics()[0]["validation_loss"].get<double>(),
             near(golden_metrics("base").back()["validation_loss"], kTolerance));
}

TEST_CASE("text through a tokenizer trains like the same tokens from a file, and is tokenised once") {
  const Json tokenized = json_in(golden("tokenized.json"));
  std::vector<uint32_t> tokens = tokenized["tokens"];
  tokens.push_back(0);  // the end token
  const Words common = {
      "model={config: {vocab_size: 481, n_positions: 12, n_embd: 8, n_layer: 1, n_head: 1}}", "parallel.dp=2",
      "data.validation=null"};
  const auto with = [&](Words more) {
    more.insert(more.begin(), common.begin(), common.end());
    return more;
  };

  const JobFolder from_tokens;
  from_tokens.write("tokens.bin", bytes_of(tokens.data(), tokens.size()));
  from_tokens.run(with({"data.train=[tokens.bin, tokens.bin]"}));

  const JobFolder from_text;
  for (const char* name : {"a.txt", "b.txt"}) from_text.write(name, tokenized["text"].get<std::string>());
  const std::string tokenizer = "data.tokenizer=" + golden("tokenizer.json").string();
  from_text.run(with({"data.train=*.txt", "data.format=text", tokenizer, "train.steps=5"}),
                {"--workers", "2"});
  const fs::path cache = fs::directory_iterator(from_text.output() / "cache")->path();
  const auto written = fs::last_write_time(cache);
  from_text.run(with({"data.train=*.txt", "data.format=text", tokenizer}));
  CHECK((fs::last_write_time(cache) == written));
  check_same_curve(from_text.metrics(), from_tokens.metrics(), 0);
  CHECK((contents(from_text.output() / "model/tokenizer.json") == contents(golden("tokenizer.json"))));
}

}  // namespace tlcoord::test
