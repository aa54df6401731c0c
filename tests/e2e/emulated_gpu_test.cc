// The real programs on the emulated GPUs of tests/emulation.

#include <dlfcn.h>

#include "common/base/host.h"
#include "tests/support/generation.h"
#include "tests/support/scripts.h"
#include "tests/support/traces.h"

namespace tlcoord::test {
namespace {

fs::path emulation_folder() { return sibling_program("tlrank").parent_path().parent_path() / "emulation"; }

// `gpus` has each one's compute capability.
Environment machine(const std::string& gpus, const std::string& visible = "0,1,2,3,4,5,6,7") {
  return {
      {"LD_LIBRARY_PATH", emulation_folder()}, {"TL_EMULATED_GPUS", gpus}, {"CUDA_VISIBLE_DEVICES", visible}};
}

Words emulated(Words overrides) {
  overrides.emplace_back("env={LD_PRELOAD: libasan.so, ASAN_OPTIONS: detect_stack_use_after_return=0}");
  return overrides;
}

std::string devices_of(const Json& status) {
  std::string devices;
  for (const Json& rank : status["ranks"])
    devices += fmt::format("{} {};", rank["node"].get<std::string>(), rank["device"].get<std::string>());
  return devices;
}

}  // namespace

TEST_CASE("2 × 2 × 2 on emulated GPUs matches PyTorch and the CPU") {
  const Words overrides =
      layout(2, 2, 2, {"precision=fp32", "communication.bucket_size=4KiB", "monitoring.trace_steps=[2, 3]"});
  const JobFolder on_gpus;
  CHECK_THAT(on_gpus.run(emulated(overrides), {"--workers", "2"}, machine("99999999")).out,
             has("in fp32 on GPUs"));
  const JobFolder on_cpus;
  on_cpus.run(overrides);
  check_same_curve(on_gpus.metrics(), on_cpus.metrics(), 1e-5);
  check_same_curve(on_gpus.metrics(), golden_metrics("base"), 1e-5);
  auto traced = tracks_of(on_gpus);
  for (const auto& [track, slices] : tracks_of(on_cpus)) CHECK(traced[track].size() == slices.size());
}

TEST_CASE("the Llama family trains and generates on emulated GPUs as in Transformers") {
  for (const auto& [name, overrides] : {std::pair("examples", layout(1, 1, 2, {"precision=fp32"})),
                                        {"qwen3", layout(1, 2, 1, {"precision=fp32"})}}) {
    const JobFolder job(name);
    job.run(emulated(overrides), {}, machine("99"));
    check_same_curve(job.metrics(), golden_metrics(name), 1e-5);
  }
  const GenerationJob job("mistral");
  job.run(emulated(layout(1, 2, 2, {"precision=fp32"})), {}, machine("9999"));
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

TEST_CASE("GPUs default to bf16, and a killed rank's job resumes bit for bit") {
  const Words overrides = emulated(layout(1, 2, 1, {"fault_tolerance.checkpoint_every=2"}));
  const JobFolder calm;
  const Result result = calm.run(overrides, {}, machine("88"));
  CHECK_THAT(result.out, has("in bf16 on GPUs"));
  CHECK_THAT(result.err, has("attention runs in chunks"));
  check_same_curve(calm.metrics(), golden_metrics("base"), kBf16Tolerance);

  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("88"));
  const JobFolder job;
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

TEST_CASE("a job on GPUs grows, and resumes from a snapshot, on the same curve") {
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
  CHECK_THAT(cluster.running(id, 2)["notices"].dump(), has("resuming from the snapshot"));
  require_more_steps(job);
  cluster.call({"cancel", id});
  cluster.finish(id);

  const JobFolder on_cpu;
  Words fixed = settings;
  fixed.push_back(fmt::format("train.steps={}", job.last_step()));
  on_cpu.run(fixed);
  check_same_curve(job.metrics(), on_cpu.metrics(), 1e-5);
}

TEST_CASE("workers offer their visible GPUs, and jobs get disjoint ones") {
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("99799", "GPU-4, 2,0,1,9,3"));
  cluster.start_worker("b", 1);
  const Json nodes = cluster.query({"nodes"});
  std::string ids;
  for (const Json& gpu : nodes[0]["gpus"]) ids += gpu["id"].dump();
  CHECK(ids == "401");  // 2 is too old, and the list ends at 9
  CHECK_THAT(cluster.call({"nodes"}).out, has("3 × Emulated GPU (3 free)"));

  const JobFolder pinned, pair, waiting, on_cpu, too_large;
  const std::string first = cluster.submit(pinned, emulated({kEndless, "resources.gpu_ids=[0]"}));
  CHECK(devices_of(cluster.running(first)) == "a cuda:0;");
  CHECK(devices_of(cluster.running(cluster.submit(pair, emulated(layout(2, 1, 1, {kEndless}))))) ==
        "a cuda:4;a cuda:1;");
  const std::string third = cluster.submit(waiting, emulated({"train.steps=1"}));
  CHECK_THAT(cluster.status(third)["reason"].get<std::string>(), has("waiting for GPUs"));
  CHECK(devices_of(cluster.finish(cluster.submit(on_cpu, {"communication.backend=gloo"}))) == "b cpu;");
  CHECK_THAT(cluster.call(too_large.command("submit", layout(4, 1, 1))).err,
             has("needs 4 GPUs, but the workers have 3 on 1 node") && has("set resources.device to cpu"));
  CHECK_THAT(cluster.call(too_large.command("submit", {"model={config: {n_layer: 12}}"})).err,
             has("do not fit on GPUs with at most 1"));
  cluster.call({"cancel", first});
  const Json status = cluster.finish(third);
  CHECK((status["state"] == "succeeded" && devices_of(status) == "a cuda:0;"));
}

TEST_CASE("programs get disjoint entries of the worker's CUDA_VISIBLE_DEVICES, unchanged") {
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("9999999", "4,GPU-2,6"));
  const std::string script = "echo $CUDA_VISIBLE_DEVICES > seen$RANK; exec sleep 1000";
  const ScriptJob pair(script, 2), single(script);
  cluster.submit(pair, {});
  cluster.submit(single, {});
  CHECK(pair.line_in("seen1") + " " + single.line_in("seen0") == "4,GPU-2 6");
}

TEST_CASE("task: collectives runs over NCCL") {
  const JobFolder job;
  const Words overrides = emulated(
      layout(2, 1, 2, {"task=collectives", "collectives.max_size=4KiB", "communication.backend=nccl"}));
  CHECK_THAT(job.run(overrides, {}, machine("9999")).out, has("correct on 4 ranks, over nccl, in bf16"));
}

TEST_CASE("device: cuda says whether the driver, a library or the device is missing") {
  const JobFolder job;
  const auto refusal = [&](const Environment& environment, Words overrides = {}) {
    overrides.emplace_back("resources.device=cuda");
    const Result result = job.try_run(overrides, {}, environment);
    CHECK(result.code != 0);
    return result.err;
  };
  if (dlopen("libnvidia-ml.so.1", RTLD_NOW) == nullptr)
    CHECK_THAT(refusal({{"CUDA_VISIBLE_DEVICES", "0"}}), has("the NVIDIA driver is missing"));
  Environment broken = machine("");
  broken.erase("TL_EMULATED_GPUS");
  CHECK_THAT(refusal(broken), has("the NVIDIA driver does not work") && has("Driver Not Loaded"));
  CHECK_THAT(refusal(machine("")), has("the driver finds no GPU"));
  CHECK_THAT(refusal(machine("7")), has("compute capability 7.0"));
  CHECK_THAT(refusal(machine("99", "5")), has("CUDA_VISIBLE_DEVICES is '5'"));
  CHECK_THAT(refusal(machine("99"), layout(3, 1, 1)),
             has("needs 3 GPUs, but this machine has 2") && has("dp 2 ×"));
  job.write("libtlcoord_cuda.so", "");
  CHECK_THAT(refusal(machine("9"), {"env.LD_LIBRARY_PATH=" + job.path().string()}),
             has("a library for GPUs is missing on worker-0"));

  TestCluster cluster;
  cluster.start_worker("a", 1, {}, broken);
  CHECK_THAT(cluster.call(job.command("submit", {"resources.device=cuda"})).err,
             has("on a, the NVIDIA driver does not work"));
  CHECK_THAT(cluster.call(job.command("submit", {}, {"--wait"})).err,
             has("runs on CPUs, since on a the NVIDIA"));
  CHECK_THAT(tlcoord(job.command("plan", {}), machine("7")).err,
             has("runs on CPUs, since the device is too old"));
}

}  // namespace tlcoord::test
