// Whole jobs under ZeRO, sequence parallelism and context parallelism.

#include "tests/support/generation.h"
#include "tests/support/recovery.h"
#include "tests/support/traces.h"

namespace tlcoord::test {

TEST_CASE("a run saved at ZeRO-3 with cp 2 resumes at tp 2 × pp 2, and stays on PyTorch's curve") {
  const std::string name = GENERATE("base", "gemma3", "examples", "lora_llama");
  const Words base = name == "lora_llama" ? Words{"model.adapter=" + golden(name).string()} : Words();
  const JobFolder job(name);
  job.run(base + Words{"parallel={dp: 2, cp: 2, zero: 3}", "train.steps=4"}, {"--workers", "2"});
  job.run(base + layout(1, 2, 2, {"train.steps=6"}));
  job.run(base + Words{"parallel={dp: 4, zero: 2, zero_group: 2}", "train.steps=8"});
  job.run(base + Words{"parallel={cp: 3, tp: 2, zero: 3}"});
  check_same_curve(job.metrics(), golden_metrics(name), 1e-5);
}

TEST_CASE("a run with more ranks than sequences gets another layout, and says so") {
  const JobFolder job;
  CHECK_THAT(job.run({"resources.world_size=4", "train.global_batch_size=2", "train.steps=2"}).err,
             has("so the planner chose"));
  CHECK(job.last_step() == 2);
}

TEST_CASE("evaluation takes cp, and generation more TP ranks than KV heads") {
  const JobFolder job("qwen3");
  job.run({"parallel.tp=4"});
  check_same_curve(job.metrics(), golden_metrics("qwen3"), 1e-5);
  job.run({"task=evaluate", "parallel={dp: 2, cp: 2, tp: 2}"});
  CHECK_THAT(json_in(job.output() / "evaluation.json")["loss"].get<double>(),
             near(golden_metrics("qwen3").back()["validation_loss"], 1e-5));

  const GenerationJob generation("qwen3");
  generation.run({"parallel.tp=4"});
  CHECK(generation.completions() == generation.expected["completions"]);
}

TEST_CASE("a sharded job comes back from a lost rank and a lost node bit for bit") {
  const Words settings =
      GENERATE(Words{"parallel={dp: 2, cp: 2, zero: 3}", "precision=bf16"},
               Words{"parallel={dp: 4, zero: 2, zero_group: 2}"}, Words{"parallel={cp: 2, tp: 2}"});
  check_recovery_from_rank_and_node(settings);
}

TEST_CASE("a trace has the gathers and the TP collectives on streams of their own, unless overlap is off") {
  const bool overlaps = GENERATE(true, false);
  const JobFolder job;
  job.run({"parallel={dp: 2, tp: 2, zero: 3, sequence_parallel: true}", "train.steps=2",
           "monitoring.trace_steps=[2, 2]", fmt::format("communication.overlap={}", overlaps)});
  auto tracks = tracks_of(job);
  const auto names_on = [&](const char* track) { return Json(tracks[{0, track}]).dump(); };
  CHECK_THAT(names_on(overlaps ? "overlapped communication" : "communication"),
             has("dp all-gather") && has("dp reduce-scatter"));
  CHECK_THAT(names_on(overlaps ? "overlapped TP communication" : "communication"),
             has("tp all-gather") && has("tp reduce-scatter"));
  CHECK_THAT(names_on(overlaps ? "communication" : "overlapped communication"), !has("dp all-gather"));
}

}  // namespace tlcoord::test
