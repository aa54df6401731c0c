// Whole jobs on the emulated GPUs of tests/emulation.

#include "tests/support/emulated_gpus.h"
#include "tests/support/generation.h"
#include "tests/support/scripts.h"
#include "tests/support/survivors.h"
#include "tests/support/traces.h"

namespace tlcoord::test {

TEST_CASE("2 × 2 × 2 on emulated GPUs matches PyTorch and the CPU") {
  // With a max_chunk_size, GPUs cut the same buckets as CPUs do.
  const Words overrides = layout(2, 2, 2,
                                 {"precision=fp32", "communication={bucket_size: 4KiB, max_chunk_size: 1MiB}",
                                  "monitoring.trace_steps=[2, 3]"});
  const JobFolder on_gpus;
  CHECK_THAT(on_gpus.run(emulated(overrides), {"--workers", "2"}, machine("99999999")).out,
             has("in fp32 on GPUs"));
  const JobFolder on_cpus;
  on_cpus.run(overrides);
  check_same_curve(on_gpus.metrics(), on_cpus.metrics(), 1e-5);
  check_same_curve(on_gpus.metrics(), golden_metrics("base"), 1e-5);
  auto traced = tracks_of(on_gpus);
  for (auto& [track, slices] : traced)  // with which GPUs confirm a step's collectives
    std::erase_if(slices, [](const Json& slice) { return slice["name"] == "world all-gather"; });
  for (const auto& [track, slices] : tracks_of(on_cpus)) CHECK(traced[track].size() == slices.size());
}

TEST_CASE("the Llama family trains and generates on emulated GPUs as in Transformers") {
  for (const auto& [name, overrides] : {std::pair("examples", layout(1, 1, 2, {"precision=fp32"})),
                                        {"qwen3", layout(1, 2, 1, {"precision=fp32"})},
                                        {"phi4", layout(1, 1, 1, {"precision=fp32"})},
                                        {"gemma3", layout(1, 2, 1, {"precision=fp32"})}}) {
    const JobFolder job(name);
    job.run(emulated(overrides), {}, machine("99"));
    check_same_curve(job.metrics(), golden_metrics(name), 1e-5);
  }
  const GenerationJob job("mistral");
  job.run(emulated(layout(1, 2, 2, {"precision=fp32"})), {}, machine("9999"));
  CHECK(job.completions() == job.expected["completions"]);
}

TEST_CASE("LoRA on emulated GPUs trains and generates as in PEFT") {
  const auto adapter_of = [](const std::string& name) { return "model.adapter=" + golden(name).string(); };
  // The frozen weights are bf16 and fp16, which fp32 jobs widen.
  for (const auto& [name, tp, precision] :
       {std::tuple("lora_llama", 2, "fp32"), {"lora_qwen2", 1, "fp32"}, {"lora_gpt2", 1, "bf16"}}) {
    const JobFolder job(name);
    job.run(emulated(layout(1, tp, 1, {adapter_of(name), std::string("precision=") + precision})), {},
            machine("99"));
    check_same_curve(job.metrics(), golden_metrics(name),
                     precision == std::string("bf16") ? kBf16Tolerance : 1e-5);
  }
  const GenerationJob job("lora_qwen2");
  job.run(emulated({"model.path=" + golden("qwen2").string(), adapter_of("lora_qwen2"), "precision=fp32"}),
          {}, machine("9"));
  CHECK(job.completions() == job.expected["completions"]);
}

TEST_CASE("offloaded shards on emulated GPUs resume, over NCCL and over a plug-in") {
  Words settings = layout(2, 1, 1,
                          {"precision=fp32", "communication.sync=reduce_scatter",
                           "memory={strategy: extreme, offload: cpu}", "train.steps=4"});
  const JobFolder job;
  job.run(emulated(settings), {}, machine("99"));
  settings.back() = "communication.backend=" + (emulation_folder() / "../tests/libtcp_backend.so").string();
  job.run(emulated(settings), {}, machine("99"));
  check_same_curve(job.metrics(), golden_metrics("base"), 1e-5);
}

TEST_CASE("ZeRO-3, cp and sequence parallelism on emulated GPUs match PyTorch, with cuDNN too") {
  const JobFolder exact("qwen3");
  exact.run(emulated({"parallel={cp: 2, tp: 2, zero: 3}", "precision=fp32", "train.steps=5"}), {},
            machine("9999"));
  exact.run(emulated({"parallel={tp: 4}", "precision=fp32"}), {}, machine("9999"));
  check_same_curve(exact.metrics(), golden_metrics("qwen3"), 1e-5);

  // At the case's own rate, bf16 leaves the fp32 curve within a few steps on one rank too.
  const std::string rate = "train.optimizer.lr=1e-6";
  const JobFolder packed("examples"), on_cpu("examples");
  CHECK_THAT(packed.run(emulated({rate, "parallel={cp: 2, zero: 3}"}), {}, machine("99")).err,
             !has("warning"));
  on_cpu.run({rate});
  check_same_curve(packed.metrics(), on_cpu.metrics(), kBf16Tolerance);
}

TEST_CASE("GPUs default to bf16, and a killed rank's job resumes bit for bit") {
  const Words overrides = emulated(layout(1, 2, 1, {"fault_tolerance.checkpoint_every=2"}));
  const JobFolder calm("llama");
  const Result result = calm.run(overrides, {}, machine("88"));
  CHECK_THAT(result.out, has("in bf16 on GPUs"));
  CHECK_THAT(result.out, has("fused, by cuDNN"));
  CHECK_THAT(result.err, !has("warning"));
  check_same_curve(calm.metrics(), golden_metrics("llama"), kBf16Tolerance);

  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("88"));
  const JobFolder job("llama");
  Words longer = overrides;
  longer.push_back(kEndless);
  const std::string id = cluster.submit(job, longer);
  const pid_t victim = cluster.running(id)["ranks"][1]["pid"];
  eventually("a checkpoint", [&] { return job.last_step() >= 3; });
  kill(victim, SIGKILL);
  cluster.running(id, 1);
  eventually("ten steps", [&] { return job.last_step() > 10 && job.lines().back()["attempt"] == 1; });
  cluster.call({"cancel", id});
  const Json status = cluster.finish(id);
  CHECK_THAT(status["reason"].get<std::string>(), has("saved at step"));
  CHECK((status["failures"].size() == 1 && status["failures"][0]["rank"] == 1));
  for (size_t step = 0; step < 10; ++step)
    CHECK(job.metrics()[step]["grad_norm"].dump() == calm.metrics()[step]["grad_norm"].dump());
}

// The rate is tiny, since in bf16 this job's weights otherwise drift apart within ten steps, on a CPU too.
TEST_CASE("cuDNN's gradients on examples of uneven length are those of the CPU") {
  const std::string rate = "train.optimizer.lr=1e-6";
  const JobFolder on_gpu("examples"), on_cpu("examples");
  CHECK_THAT(on_gpu.run(emulated({rate, "train.deterministic=false"}), {}, machine("9")).out,
             has("fused, by cuDNN, not deterministic"));
  on_cpu.run({rate});
  check_same_curve(on_gpu.metrics(), on_cpu.metrics(), kBf16Tolerance);
}

TEST_CASE("cuDNN trains layers with and without a sliding window as the CPU does") {
  const Words settings = {
      "train.steps=3",
      "model={config: {model_type: qwen2, vocab_size: 257, hidden_size: 32, intermediate_size: 32, "
      "num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2, "
      "max_position_embeddings: 16, use_sliding_window: true, sliding_window: 3, "
      "max_window_layers: 1, initializer_range: 0.2}}"};
  const JobFolder on_gpu, on_cpu;
  CHECK_THAT(on_gpu.run(emulated(settings), {}, machine("9")).out, has("fused, by cuDNN"));
  on_cpu.run(settings);
  check_same_curve(on_gpu.metrics(), on_cpu.metrics(), kBf16Tolerance);
}

TEST_CASE("a job says so, and trains on, if cuDNN refuses its shape or the driver its pinned memory") {
  const JobFolder job("llama");
  const Environment fussy =
      with(with(machine("9"), "TL_EMULATED_CUDNN_REFUSES", "1"), "TL_EMULATED_PINNING_FAILS", "1");
  CHECK_THAT(job.run(emulated({"fault_tolerance={snapshot_every: 2, checkpoint_every: 3}"}), {}, fussy).err,
             has("uses chunked attention") && has("will hold up training for longer"));
  check_same_curve(job.metrics(), golden_metrics("llama"), kBf16Tolerance);
}

TEST_CASE("automatic snapshots on a GPU go on in both slots after a resume from one") {
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("9"));
  const JobFolder job;
  const std::string id = cluster.submit(job, emulated({kEndless}));
  for (int attempt = 0; attempt < 2; ++attempt) {
    const pid_t rank = cluster.running(id, attempt)["ranks"][0]["pid"];
    for (int snapshot = 0; snapshot < 3; ++snapshot) {
      const int64_t step = job.last_step();
      eventually("a snapshot", [&] { return cluster.status(id)["snapshot_step"] > step; });
    }
    kill(rank, SIGKILL);
  }
  const std::string notices = cluster.running(id, 2)["notices"].dump();
  CHECK_THAT(notices, has("resuming from the snapshot") && !has("warning"));
}

TEST_CASE("a job on GPUs grows, and recovers at its new size, on the same curve") {
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("9", "0"));
  const JobFolder job;
  const Words settings = {kEndless, "precision=fp32", "data.validation=null", "train.optimizer.min_lr=1e-6"};
  Words elastic = emulated(settings);
  elastic.insert(elastic.end(),
                 {"resources.world_size={min: 1, max: 2}", "fault_tolerance.snapshot_every=1"});
  const std::string id = cluster.submit(job, elastic);
  CHECK(devices_of(cluster.running(id)) == "a cuda:0;");
  require_more_steps(job);
  cluster.start_worker("b", 1, {}, machine("99", "1"));
  const Json grown = cluster.running(id, 1);
  CHECK(devices_of(grown) == "a cuda:0;b cuda:1;");
  require_more_steps(job);
  kill(grown["ranks"][1]["pid"], SIGKILL);
  CHECK_THAT(cluster.running(id, 2)["notices"].dump(), has("1 surviving rank"));
  require_more_steps(job);
  cluster.call({"cancel", id});
  cluster.finish(id);

  const JobFolder on_cpu;
  Words fixed = settings;
  fixed.push_back(fmt::format("train.steps={}", job.last_step()));
  on_cpu.run(fixed);
  check_same_curve(job.metrics(), on_cpu.metrics(), 1e-5);
}

TEST_CASE("on GPUs, survivors abort NCCL and keep their state, and a spare with a context joins them") {
  TestCluster cluster;
  const Process& worker = cluster.start_worker("a", 1, {}, machine("9999"));
  const JobFolder job;
  const Words settings = emulated({GENERATE("parallel={dp: 2, tp: 2}", "parallel={dp: 4}"), kEndless,
                                   "data.validation=null", "fault_tolerance.snapshot_every=2"});
  const std::string id = cluster.submit(job, settings);
  eventually("the spare", [&] { return cluster.status(id)["ranks"][3]["warm_restart_ready"] == true; });
  const std::vector<pid_t> waiting = children_of(worker);
  check_survival(cluster, id, job, 3);
  CHECK(std::ranges::count(waiting, pids_of(cluster.status(id))[3]) == 1);
  CHECK_THAT(stop_job(cluster, id, job)["notices"].dump(), !has("warning") && !has("no GPU context"));
  CHECK(std::ssize(job.lines()) == job.last_step());

  const JobFolder calm;
  calm.run(settings + Words{fmt::format("train.steps={}", job.last_step())}, {}, machine("9999"));
  check_same_curve(job.metrics(), calm.metrics(), 0);
}

TEST_CASE("task: collectives runs over NCCL") {
  const JobFolder job;
  const Words overrides = emulated(
      layout(2, 1, 2, {"task=collectives", "collectives.max_size=4KiB", "communication.backend=nccl"}));
  CHECK_THAT(job.run(overrides, {}, machine("9999")).out, has("correct on 4 ranks, over nccl, in bf16"));
}

}  // namespace tlcoord::test
