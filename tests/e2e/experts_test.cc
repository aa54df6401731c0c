// Whole jobs with a mixture of experts.

#include "tests/support/emulated_gpus.h"
#include "tests/support/generation.h"
#include "tests/support/recovery.h"
#include "tests/support/traces.h"

namespace tlcoord::test {
namespace {

const std::string kAllAxes = "parallel={ep: 2, tp: 2, pp: 2}";

}  // namespace

TEST_CASE(
    "a mixture of experts matches Transformers without the auxiliary loss, and its definition with it") {
  const std::string name = GENERATE("qwen3_moe", "mixtral");
  for (const std::string& parallel : {std::string("parallel={}"), kAllAxes}) {
    INFO(name << " " << parallel);
    const JobFolder without(name);
    without.run({parallel, "train.router_aux_loss=0"});
    check_same_curve(without.metrics(), golden_case("without_aux_loss", name), 1e-5);
    CHECK_THAT(tlcoord(without.command("run", {parallel})).err, has("train.router_aux_loss 0, not 0."));
    const JobFolder with_it(name);
    CHECK_THAT(with_it.run({parallel}).out, has("expert load"));
    CHECK_THAT(tlcoord({"plan", with_it.output() / "job.yaml", "--set", "train.steps=11"}).err,
               !has("decay_steps"));
    check_same_curve(with_it.metrics(), golden_metrics(name), 1e-5);
  }
}

TEST_CASE("a run with experts resumes under any other ep, and stays on its curve") {
  const std::string name = GENERATE("qwen3_moe", "lora_mixtral");
  const bool has_lora = name == "lora_mixtral";
  const Words base = has_lora ? Words{"model.adapter=" + golden(name).string()} : Words();
  const JobFolder job(name);
  job.run(base + Words{"parallel={dp: 4, ep: 2, zero: 3}", "train.steps=3"}, {"--workers", "2"});
  job.run(base + Words{has_lora ? "parallel={ep: 4}" : "parallel={ep: 3, tp: 2}", "train.steps=5"});
  job.run(base + Words{"train.steps=7"});
  job.run(base + Words{"parallel={ep: 2, cp: 2, pp: 2, zero: 1}"});
  check_same_curve(job.metrics(), golden_metrics(name), 1e-5);
}

// One or two threads each take whole experts, and nine share the crowded ones.
TEST_CASE("with experts, the number of threads does not change a bit") {
  const std::string model =
      "model={config: {model_type: mixtral, vocab_size: 257, hidden_size: 96, intermediate_size: 80, "
      "num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2}}";
  const std::string precision = GENERATE("precision=fp32", "precision=bf16");
  const auto weights = [&](int threads) {
    const JobFolder job;
    job.run({model, "data.sequence_length=32", "train.steps=2", precision,
             fmt::format("resources.threads_per_rank={}", threads)});
    return job.weights();
  };
  const std::string alone = weights(1);
  for (const int threads : {2, 9}) CHECK((weights(threads) == alone));
}

TEST_CASE("an adapter of the experts is refused for that reason, and all-linear gets a notice", "[light]") {
  const JobFolder job("lora_mixtral");
  job.copy(golden("lora_mixtral"), "adapter");
  Json config = json_in(golden("lora_mixtral/adapter_config.json"));
  config.update({{"target_parameters", {"gate_up_proj"}}, {"alpha_pattern", {{"gate_up_proj", 16}}}});
  job.write("adapter/adapter_config.json", config.dump());
  CHECK_THAT(tlcoord(job.command("plan", {"model.adapter=adapter"})).err, has("changes experts or routers"));
  CHECK_THAT(tlcoord(job.command("plan", {"lora.targets=all-linear"})).err,
             has("only attention gets adapters"));
}

TEST_CASE("replicas without samples or prompts still serve their experts") {
  const JobFolder job("qwen3_moe");
  job.run({"task=evaluate", "parallel={ep: 6}", "train.micro_batch_size=1"});
  CHECK_THAT(json_in(job.output() / "evaluation.json")["loss"].get<double>(),
             near(golden_case("training.json", "qwen3_moe")["evaluation"]["loss"], 1e-6));
  for (const auto& [name, parallel] :
       {std::pair<std::string, std::string>("qwen3_moe", "parallel={ep: 6}"), {"mixtral", kAllAxes}}) {
    const GenerationJob generation(name);
    generation.run({parallel});
    CHECK(generation.completions() == generation.expected["completions"]);
  }
}

TEST_CASE("a job with expert parallelism comes back from a lost rank and a lost node bit for bit") {
  check_recovery_from_rank_and_node({"model.path=" + golden("mixtral").string(), "parallel={dp: 4, ep: 2}"});
}

TEST_CASE("experts on emulated GPUs train, resume and generate as in Transformers") {
  const JobFolder job("qwen3_moe");
  job.run(emulated({"parallel={ep: 2, tp: 2}", "precision=fp32", "train.steps=5",
                    "monitoring.trace_steps=[2, 2]"}),
          {}, machine("9999"));
  CHECK_THAT((Json(tracks_of(job)[{0, "overlapped TP communication"}]).dump()), has("ep all-to-all"));
  job.run(emulated({"precision=fp32"}), {}, machine("9"));
  check_same_curve(job.metrics(), golden_metrics("qwen3_moe"), 1e-5);

  // The frozen experts are bf16, which fp32 jobs widen.
  const JobFolder adapted("lora_mixtral");
  adapted.run(
      emulated({"parallel.ep=2", "precision=fp32", "model.adapter=" + golden("lora_mixtral").string()}), {},
      machine("99"));
  check_same_curve(adapted.metrics(), golden_metrics("lora_mixtral"), 1e-5);

  const GenerationJob generation("mixtral");
  generation.run(emulated({"parallel.ep=2", "precision=fp32"}), {}, machine("99"));
  CHECK(generation.completions() == generation.expected["completions"]);
}

// In bf16 some tokens would choose other experts than in fp32, so here every token uses all.
TEST_CASE("experts in bf16 on emulated GPUs follow the CPU, on examples of uneven length") {
  const std::string model =
      "model={config: {model_type: mixtral, vocab_size: 483, hidden_size: 32, intermediate_size: 16, "
      "num_hidden_layers: 2, num_attention_heads: 2, num_key_value_heads: 2, num_local_experts: 2, "
      "initializer_range: 0.1}}";
  const Words settings = {model,
                          "train.steps=3",
                          "data.tokenizer=" + golden("llama/tokenizer.json").string(),
                          "train.optimizer.lr=1e-6",
                          "train.router_aux_loss=0.1",
                          "data.validation=null"};
  const JobFolder on_gpus("examples"), on_cpu("examples");
  on_gpus.run(emulated(settings + Words{"parallel.ep=2"}), {}, machine("99"));
  on_cpu.run(settings);
  check_same_curve(on_gpus.metrics(), on_cpu.metrics(), kBf16Tolerance);
}

}  // namespace tlcoord::test
