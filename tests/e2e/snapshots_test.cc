#include <set>

#include "tests/support/scripts.h"
#include "tests/support/survivors.h"

namespace tlcoord::test {
namespace {

// Without survivors, which would make a snapshot needless.
const Words kEveryStep = {kEndless, "data.validation=null", "data.shuffle=true",
                          "fault_tolerance={snapshot_every: 1, warm_restart: false}"};

// The bytes of the snapshots that a worker has open.
int64_t bytes_held_by(const Process& worker) {
  int64_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(fmt::format("/proc/{}/fd", worker.pid()))) {
    std::error_code closed;
    if (fs::read_symlink(entry, closed).string().find("snapshot") == std::string::npos) continue;
    const auto size = static_cast<int64_t>(fs::file_size(entry, closed));
    bytes += closed ? 0 : size;
  }
  return bytes;
}

}  // namespace

TEST_CASE("with a snapshot of every step, a failure costs at most one") {
  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b", "c"}) cluster.start_worker(name, 2);
  const JobFolder job;
  // Replicas on both nodes; replicas that share a node; no replicas; and a job on one node.
  const Words settings = GENERATE(layout(2, 2, 1, kEveryStep), layout(2, 1, 1, kEveryStep),
                                  layout(1, 2, 2, kEveryStep), layout(4, 1, 1, kEveryStep));
  const std::string id = cluster.submit(job, settings);
  const pid_t victim = cluster.running(id)["ranks"][1]["pid"];
  require_more_steps(job);
  kill(victim, SIGKILL);
  const std::string node = cluster.running(id, 1)["ranks"][0]["node"];  // a restart may go elsewhere
  require_more_steps(job);
  cluster.worker(node).signal(SIGKILL);
  CHECK(job.checkpoints().empty());
  cluster.running(id, 2);
  const Json status = stop_job(cluster, id, job);

  INFO(status["notices"]);
  CHECK(status["failures"][1]["cause"] == "node_lost");
  CHECK(std::ssize(job.lines()) <= job.last_step() + 2);
  check_as_if_undisturbed(job, settings);
}

TEST_CASE("snapshots come by themselves, within the plan's memory, and are freed when the job ends") {
  TestCluster cluster;
  const Process& worker = cluster.start_worker("a", 1);
  const Process& other = cluster.start_worker("b", 1);
  const JobFolder job;
  const Words settings = layout(1, 1, 2, {kEndless});
  const std::string id = cluster.submit(job, settings);
  std::set<int64_t> steps;
  eventually("three snapshots", [&] {
    return steps.insert(cluster.status(id)["snapshot_step"].get<int64_t>()), steps.size() > 3;
  });
  const Json plan = Json::parse(tlcoord(job.command("plan", settings, {"--json"})).out);
  const int64_t planned =
      plan["ranks"][0]["memory"]["host"].get<int64_t>() + plan["ranks"][1]["memory"]["host"].get<int64_t>();
  CHECK(bytes_held_by(worker) + bytes_held_by(other) > planned / 3);
  CHECK(bytes_held_by(worker) + bytes_held_by(other) <= planned);
  CHECK(cluster.query({"nodes"})[0]["snapshot_bytes"] > 0);

  kill(cluster.status(id)["ranks"][0]["pid"], SIGKILL);
  CHECK_THAT(cluster.running(id, 1)["notices"].dump(), has("resuming from the snapshot of step"));
  stop_job(cluster, id, job);
  eventually("the memory to be freed", [&] { return bytes_held_by(worker) + bytes_held_by(other) == 0; });
}

TEST_CASE("past --snapshot-memory, auto falls back to the disk and a number is refused") {
  TestCluster cluster;
  const Process& worker = cluster.start_worker("a", 1, {"--snapshot-memory", "100KiB"});
  const JobFolder job;
  const Result refused = cluster.call(job.command("submit", kEveryStep));
  CHECK(refused.code == 2);
  CHECK_THAT(refused.err, has("not enough memory for snapshots") && has("--snapshot-memory leaves 100"));

  const std::string id = cluster.submit(job, {kEndless, "fault_tolerance.checkpoint_every=5"});
  const Json status = cluster.running(id);
  CHECK_THAT(status["notices"].dump(), has("there are no snapshots") && has("--snapshot-memory"));
  eventually("a checkpoint", [&] { return job.last_step() > 20; });
  CHECK(bytes_held_by(worker) == 0);
  kill(status["ranks"][0]["pid"], SIGKILL);
  CHECK_THAT(cluster.running(id, 1)["notices"].dump(), has("resuming from the checkpoint"));
}

TEST_CASE("restarts do not put off a checkpoint that falls due by time") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, kEveryStep);
  const pid_t rank = cluster.running(id)["ranks"][0]["pid"];
  require_more_steps(job);
  fs::last_write_time(job.output() / ".generations/owner",
                      fs::file_time_type::clock::now() - std::chrono::minutes(11));
  kill(rank, SIGKILL);
  eventually("a checkpoint", [&] { return !job.checkpoints().empty(); });
  CHECK_THAT(job.checkpoints()[0], has("gen-2"));
}

TEST_CASE("an attempt without room for snapshots keeps the one that it resumed from") {
  TestCluster cluster(kQuickHeartbeats);
  cluster.start_worker("a", 1);
  cluster.start_worker("b", 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, {kEndless});
  eventually("a snapshot", [&] { return cluster.status(id)["snapshot_step"] > 0; });
  cluster.start_worker("c", 1, {"--snapshot-memory", "0"});
  cluster.call({"drain", "b"});
  cluster.worker("a").signal(SIGKILL);
  const Json status = cluster.running(id, 1);
  REQUIRE_THAT(status["notices"].dump(), has("there are no snapshots"));
  require_more_steps(job);
  kill(status["ranks"][0]["pid"], SIGKILL);
  cluster.running(id, 2);
  std::string log;
  eventually("its log", [&] {
    return (log = cluster.call({"logs", id, "--attempt", "2"}).out).find("holding") != std::string::npos;
  });
  CHECK_THAT(log, has("resuming from the snapshot"));
}

TEST_CASE("a damaged snapshot is not used") {
  TestCluster cluster;
  const Process& worker = cluster.start_worker("a", 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, kEveryStep);
  const pid_t rank = cluster.running(id)["ranks"][0]["pid"];
  require_more_steps(job);
  suspend(rank);
  for (const auto& entry : fs::directory_iterator(fmt::format("/proc/{}/fd", worker.pid()))) {
    std::error_code closed;
    if (fs::read_symlink(entry, closed).string().find("snapshot") != std::string::npos)
      flip_bit(entry, static_cast<int64_t>(fs::file_size(entry)) - 9);
  }
  kill(rank, SIGKILL);
  CHECK_THAT(cluster.running(id, 1)["notices"].dump(), has("could not be used") && has("checksum"));
  const int64_t furthest = std::ssize(job.lines());
  eventually("the steps to be made up for", [&] { return job.last_step() > furthest; });
  stop_job(cluster, id, job);
  check_as_if_undisturbed(job, kEveryStep);
}

TEST_CASE("an elastic job shrinks when rank 0's node is lost and grows again, on the same curve") {
  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b", "c"}) cluster.start_worker(name, 1);
  const JobFolder job;
  // The rate has decayed long before rounding can grow.
  const Words settings = {kEndless, "data.validation=null", "fault_tolerance.snapshot_every=1",
                          "train.optimizer.min_lr=1e-6"};
  Words elastic = settings;
  elastic.emplace_back("resources.world_size={min: 2, max: 3}");
  const std::string id = cluster.submit(job, elastic);
  CHECK(cluster.running(id)["world_size"] == 3);
  require_more_steps(job);
  cluster.worker("a").signal(SIGKILL);
  CHECK(cluster.running(id, 1)["world_size"] == 2);
  require_more_steps(job);
  cluster.start_worker("d", 1);
  CHECK(cluster.running(id, 2)["world_size"] == 3);
  require_more_steps(job);

  for (const char* name : {"b", "c"}) cluster.call({"drain", name});
  eventually("the job to wait",
             [&] { return text_of(cluster.status(id)["reason"]).starts_with("waiting for workers"); });
  CHECK_THAT(text_of(cluster.status(id)["reason"]), has("needs 2 CPU slots"));
  CHECK(cluster.status(id)["restarts"] == 1);
  CHECK(std::ssize(job.lines()) <= job.last_step() + 1);

  const JobFolder alone;
  Words fixed = settings;
  fixed.push_back(fmt::format("train.steps={}", job.last_step()));
  alone.run(fixed);
  check_same_curve(job.metrics(), alone.metrics(), 1e-5);
}

}  // namespace tlcoord::test
