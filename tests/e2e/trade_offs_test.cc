#include <fstream>

#include "common/base/host.h"
#include "common/base/text.h"
#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

const Words kSmallBuckets = {"communication.bucket_size=5KiB"};

Words with(Words first, const Words& more) {
  first.insert(first.end(), more.begin(), more.end());
  return first;
}

std::string example_plug_in() {
  return sibling_program("tlcoord").parent_path() / "../tests/libtcp_backend.so";
}

}  // namespace

TEST_CASE("a run that changes layout and options at every resume stays on PyTorch's curve") {
  const std::string name = GENERATE("base", "qwen3");
  const JobFolder job(name);
  const Words sharded = with(kSmallBuckets, {"communication.sync=reduce_scatter"});
  job.run(layout(3, 2, 1, with(sharded, {"train.steps=2", "memory={strategy: extreme, offload: disk}"})));
  job.run(layout(2, 1, 2,
                 with(sharded,
                      {"train.steps=4", "parallel.schedule=zero_bubble", "parallel.order=[pp, tp, dp]"})),
          {"--workers", "2"});
  job.run(layout(4, 1, 1, {"train.steps=6", "communication={sync: all_gather, algorithm: hierarchical}"}),
          {"--workers", "2"});
  job.run({"train.steps=8", "parallel=auto", "resources.world_size=4",
           "train.dynamic_batching={enabled: true, every: 1}"});
  job.run(layout(
      2, 1, 2,
      with(sharded, {"communication.backend=" + example_plug_in(), "memory.gradient_checkpointing=true"})));
  check_same_curve(job.metrics(), golden_metrics(name), 1e-5);
  job.run({"task=evaluate", "model.path=out/model"});
  CHECK_THAT(json_in(job.output() / "evaluation.json")["loss"].get<double>(),
             near(golden_metrics(name).back()["validation_loss"], 1e-5));
}

TEST_CASE("virtual stages match PyTorch, in validation too") {
  const JobFolder job;
  job.run(layout(2, 1, 2,
                 {GENERATE("parallel.schedule=interleaved", "parallel.schedule=round_robin"),
                  "train.micro_batch_size=2"}));
  check_same_curve(job.metrics(), golden_metrics("base"), 1e-5);
}

TEST_CASE("residuals survive a restart bit for bit, and a new layout drops them with a notice") {
  const std::string codec = GENERATE("{type: quantize, bits: 1}", "{type: top_k}", "{type: power_sgd}");
  const Words options =
      with(kSmallBuckets, {"communication.compression=" + codec, "precision=bf16", "memory.offload=disk"});
  const JobFolder job;
  job.run(layout(3, 1, 1, with(options, {"train.steps=4"})));
  CHECK_THAT(job.run(layout(3, 1, 1, options)).err, !has("residuals"));
  check_as_if_undisturbed(job, layout(3, 1, 1, options));

  const JobFolder forgetful;
  forgetful.run(layout(3, 1, 1, with(options, {"communication.compression.error_feedback=false"})));
  CHECK((forgetful.weights() != job.weights()));
  CHECK_THAT(job.run(layout(2, 1, 1, with(options, {"train.steps=12"}))).err, has("residuals are dropped"));
}

TEST_CASE("shards and residuals come back from snapshots when a node is lost") {
  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b", "c"}) cluster.start_worker(name, 2);
  const JobFolder job;
  const Words settings = layout(
      2, 1, 2,
      with(kSmallBuckets, {kEndless, "data.validation=null", "fault_tolerance.snapshot_every=1",
                           "communication.sync=reduce_scatter", "communication.compression.type=quantize"}));
  const std::string id = cluster.submit(job, settings);
  const std::string node = cluster.running(id)["ranks"][0]["node"];
  require_more_steps(job);
  cluster.worker(node).signal(SIGKILL);
  CHECK_THAT(cluster.running(id, 1)["notices"].dump(), has("resuming from the snapshot"));
  require_more_steps(job);
  cluster.call({"cancel", id});
  cluster.finish(id);
  CHECK(std::ssize(job.lines()) <= job.last_step() + 1);
  check_as_if_undisturbed(job, settings);
}

TEST_CASE("an elastic job with sharded state shrinks and grows on one curve") {
  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b", "c"}) cluster.start_worker(name, 1);
  const JobFolder job;
  const Words settings = {"data.validation=null", "train.optimizer.lr=1e-6", "train.optimizer.min_lr=0"};
  const std::string id = cluster.submit(
      job, with(settings, {kEndless, GENERATE("parallel=auto", "parallel.zero=3"),
                           "resources.world_size={min: 2, max: 3}", "communication.sync=reduce_scatter",
                           "fault_tolerance.snapshot_every=1"}));
  cluster.running(id);
  require_more_steps(job);
  cluster.worker("b").signal(SIGKILL);
  CHECK(cluster.running(id, 1)["world_size"] == 2);
  require_more_steps(job);
  cluster.start_worker("d", 1);
  CHECK(cluster.running(id, 2)["world_size"] == 3);
  require_more_steps(job);
  cluster.call({"cancel", id});
  cluster.finish(id);
  const JobFolder alone;
  alone.run(with(settings, {fmt::format("train.steps={}", job.last_step())}));
  check_same_curve(job.metrics(), alone.metrics(), 1e-5);
}

TEST_CASE("dynamic batching takes samples from a slow replica") {
  TestCluster cluster;
  for (const char* name : {"a", "b"}) cluster.start_bad_worker(name, 1);
  cluster.write("b/slow", "");
  const JobFolder job;
  const std::string id =
      cluster.submit(job, layout(2, 1, 1, {"train.dynamic_batching={enabled: true, every: 3}"}));
  CHECK(cluster.finish(id)["ranks"][1]["node"] == "b");
  CHECK_THAT(cluster.call({"logs", id}).out, has("the replicas take 9, 1"));
  check_same_curve(job.metrics(), golden_metrics("base"), 1e-5);
}

TEST_CASE("ranks of one node share nameless memory unless the job asks for Gloo, and the bits are the same") {
  TestCluster cluster;
  cluster.start_worker("a", 3);
  const JobFolder job;
  const Words settings =
      layout(3, 1, 1,
             {kEndless, "data.validation=null",
              GENERATE("communication.algorithm=adaptive", "communication.algorithm=ring")});
  const std::string id = cluster.submit(job, settings);
  const auto links_of = [&](const std::string& which, const JobFolder& folder) {
    const pid_t rank = cluster.running(which)["ranks"][0]["pid"];
    require_more_steps(folder);
    std::ifstream maps(fmt::format("/proc/{}/maps", rank));
    int count = 0;
    for (std::string line; std::getline(maps, line);)
      count += line.ends_with("/memfd:tlrank-link (deleted)") ? 1 : 0;
    cluster.call({"cancel", which});
    cluster.finish(which);
    return count;
  };
  CHECK(links_of(id, job) == 4);  // two peers, in the world and in dp
  const Words over_gloo = with(settings, {"communication.backend=gloo"});
  check_as_if_undisturbed(job, over_gloo);
  const JobFolder other;
  CHECK(links_of(cluster.submit(other, over_gloo), other) == 0);
}

TEST_CASE("a plug-in or a scratch folder that cannot work is refused with the cure") {
  const JobFolder job;
  CHECK_THAT(job.try_run(layout(2, 1, 1, {"communication.backend=absent.so"})).err,
             has("absent.so") && has("tlcoord/backend.h"));
  const std::string other = fs::path(example_plug_in()).replace_filename("libbad_hardware.so");
  CHECK_THAT(job.try_run({"communication.backend=" + other}).err, has("tlcoord_open_backend"));
  CHECK_THAT(job.try_run({"memory.offload=disk", "env.TMPDIR=" + (job / "absent").string()}).err,
             has("set env.TMPDIR"));
}

TEST_CASE("plan draws the schedule") {
  CHECK_THAT(
      tlcoord(JobFolder().command(
                  "plan", layout(1, 1, 2, {"parallel.schedule=zero_bubble", "train.micro_batch_size=4"})))
          .out,
      has("stage 0  01.Aw2BwCw\nstage 1  .0A1Bw2Cww\n"));
}

}  // namespace tlcoord::test
