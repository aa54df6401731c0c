// What workers and ranks make of a machine's GPUs, driver and NCCL.

#include <dlfcn.h>
#include <sched.h>

#include "tests/support/emulated_gpus.h"
#include "tests/support/scripts.h"

namespace tlcoord::test {

TEST_CASE("workers offer their visible GPUs, and jobs get disjoint ones") {
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("99m99", "GPU-4, 2,0,1,9,3"));
  cluster.start_worker("b", 1);
  const Json nodes = cluster.query({"nodes"});
  std::string ids;
  for (const Json& gpu : nodes[0]["gpus"]) ids += gpu["id"].dump();
  CHECK(ids == "401");  // 2 has MIG on, and the list ends at 9
  CHECK_THAT(cluster.worker("a").err(), has("MIG is on for GPU 2"));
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
  CHECK_THAT(cluster.call(too_large.command("submit", {"model={config: {n_layer: 36}}"})).err,
             has("do not fit on GPUs with at most 3"));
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

TEST_CASE("beside a GPU that cannot be used, the others are selected by UUID") {
  const ScriptJob program("echo $CUDA_VISIBLE_DEVICES > seen");
  const std::string visible =
      GENERATE("--unset=CUDA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES=GPU-0,GPU-1-emulated");
  REQUIRE(Process("/usr/bin/env", {visible, sibling_program("tlcoord"), "run", program / "job.json"},
                  machine("m9"))
              .wait()
              .code == 0);
  CHECK(program.line_in("seen") == "GPU-1-emulated");
}

TEST_CASE("plan goes by this machine's GPUs where run would, and else says that it knows no limit") {
  const JobFolder job;
  const std::string large = "model={config: {n_layer: 36}}";
  CHECK_THAT(tlcoord(job.command("plan", {large}), machine("9")).err, has("GPU 0 has 3.0 GiB usable"));
  CHECK_THAT(tlcoord(job.command("plan", {large, "parallel.dp=2"}), machine("9")).err,
             has("to be unlimited"));
  CHECK_THAT(tlcoord(job.command("plan", {large, "hardware.gpu=h100"}), machine("9")).out,
             has("H100, with 80 GB"));
  CHECK_THAT(job.try_run(layout(2, 1, 1), {}, machine("79")).err, has("has 1 (the device is too old"));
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
  CHECK_THAT(refusal(machine("m")), has("MIG is on for GPU 0") && has("nvidia-smi -i 0 -mig 0"));
  CHECK_THAT(refusal(machine("m", "MIG-4f2e")), has("names a MIG instance"));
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

TEST_CASE("a GPU that is too old for the engine still serves a command") {
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("7", "0"));
  CHECK(cluster.query({"nodes"})[0]["gpus"][0]["compute_capability"] == 7.0);
  const ScriptJob program("echo $CUDA_VISIBLE_DEVICES > seen");
  CHECK(devices_of(cluster.finish(cluster.submit(program, {}))) == "a cuda:0;");
  CHECK(program.line_in("seen") == "0");
  const JobFolder job;
  CHECK_THAT(cluster.call(job.command("submit", {"resources.device=cuda"})).err,
             has("compute capability 7.0"));
  CHECK_THAT(cluster.call(job.command("submit", {}, {"--wait"})).err,
             has("runs on CPUs, since on a the device is too old"));
}

TEST_CASE("a rank is bound to the CPUs near its GPU, if they are enough for its threads") {
  const std::string cpu = std::to_string(sched_getcpu());
  TestCluster cluster;
  cluster.start_worker("a", 2, {}, with(machine("99"), "TL_EMULATED_NEAR_CPU", cpu));
  const std::string script = "sed -n 's/Cpus_allowed_list:.//p' /proc/self/status > cpus$RANK";
  const ScriptJob pair(script, 2), wide(script);
  cluster.finish(cluster.submit(pair, {"resources.threads_per_rank=1"}));
  cluster.finish(cluster.submit(wide, {"resources.threads_per_rank=2"}));
  CHECK(pair.line_in("cpus0") == cpu);
  CHECK(wide.line_in("cpus0") == pair.line_in("cpus1"));
  CHECK((usable_cores() == 1 || pair.line_in("cpus1") != cpu));
}

TEST_CASE("NCCL's trouble on one node is blamed on that node") {
  const Words collectives =
      layout(2, 1, 1, {"task=collectives", "collectives.max_size=1KiB", "fault_tolerance.max_restarts=0"});
  const auto [variable, value, explanation] =
      GENERATE(Catch::Generators::table<std::string, std::string, std::string>(
          {{"TL_EMULATED_NCCL_VERSION", "22105", "NCCL on b is 2.21.5, and 2.26 or later is needed"},
           {"TL_EMULATED_NCCL_VERSION", "22703", "NCCL is 2.27.3 on b and 2.28.9 on rank 0's node"},
           {"TL_EMULATED_SMALL_SHM", "1", "a system call failed on this node"}}));
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, machine("9", "0"));
  cluster.start_worker("b", 1, {}, with(machine("99", "1"), variable, value));
  const JobFolder job;
  const Json failure = cluster.finish(cluster.submit(job, emulated(collectives)))["failures"].at(0);
  CHECK(text_of(failure["node"]) == "b");
  CHECK_THAT(text_of(failure["detail"]), has(explanation));
}

TEST_CASE("a job says when NCCL connects its hosts over plain sockets") {
  const auto [second_host, has_rdma] =
      GENERATE(Catch::Generators::table<std::string, bool>({{"b", false}, {"b", true}, {"a", false}}));
  const JobFolder job;
  TestCluster cluster;
  const std::string device = has_rdma ? job.write("uverbs0", "").string() : "";
  cluster.start_worker("a", 1, {}, with(machine("9", "0"), "NCCL_HOSTID", "a"));
  cluster.start_worker(
      "b", 1, {},
      with(with(machine("99", "1"), "NCCL_HOSTID", second_host), "TL_EMULATED_RDMA_DEVICE", device));
  const Json status = cluster.finish(
      cluster.submit(job, emulated(layout(2, 1, 1, {"task=collectives", "collectives.max_size=1KiB"}))));
  CHECK(status["state"] == "succeeded");
  CHECK((status["notices"].dump().find("plain TCP sockets") != std::string::npos) ==
        (second_host == "b" && !has_rdma));
}

TEST_CASE("a GPU that the planner does not know is planned for as its message advises") {
  const JobFolder job;
  CHECK_THAT(tlcoord(job.command("plan", {"hardware.gpu=MI300X"})).err,
             has("RTX 4090") && has("give hardware.teraflops and resources.max_memory_per_device"));
  CHECK_THAT(
      tlcoord(job.command("plan", {"hardware.teraflops=91", "resources.max_memory_per_device=48GiB"})).out,
      has("in bf16 on GPUs"));
  CHECK_THAT(tlcoord(job.command("plan", {"hardware.teraflops=0.2"})).out, has("on CPUs"));
}

TEST_CASE("check names a GPU that flips one bit and one with memory errors, and sets only those aside") {
  Environment environment =
      with(with(machine("9999"), "TL_EMULATED_BAD_GPU", "1"), "TL_EMULATED_BAD_MEMORY", "2");
  environment.insert(
      {{"LD_PRELOAD", "libasan.so"}, {"ASAN_OPTIONS", "detect_stack_use_after_return=0:detect_leaks=0"}});
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, environment);
  const Result result = cluster.call({"check"});
  CHECK(result.code == 1);
  CHECK_THAT(result.out, has("GPU 1 fails: a matmul with an exact answer") &&
                             has("GPU 2 has had 2 uncorrected") && !has("GPU 0") && !has("GPU 3"));
  const Json node = cluster.query({"nodes"})[0];
  CHECK(node["state"] == "ready");
  for (const Json& gpu : node["gpus"]) CHECK(gpu["free"] == (gpu["id"] == 0 || gpu["id"] == 3));
}

}  // namespace tlcoord::test
