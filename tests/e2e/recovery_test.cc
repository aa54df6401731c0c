#include "tests/support/catch.h"
#include "tests/support/programs.h"

namespace tlcoord::test {
namespace {

// Long enough that a fault always lands well before the end; warm-up and decay both span the faults.
const Words kLongJob = layout(
    2, 2, 2,
    {"train.steps=150", "train.micro_batch_size=3", "data.shuffle=true", "train.optimizer.warmup_steps=15",
     "train.optimizer.decay_steps=150", "fault_tolerance.checkpoint_every=7"});

void check_finished_alike(const JobFolder& job) {
  check_as_if_undisturbed(job, kLongJob);
  CHECK(job.last_step() == 150);
  CHECK(job.lines().back()["attempt"] == 1);
}

std::vector<pid_t> pids_on(const Json& status, const std::string& node) {
  std::vector<pid_t> pids;
  for (const Json& rank : status["ranks"]) {
    if (rank["node"] == node) pids.push_back(rank["pid"]);
  }
  REQUIRE(!pids.empty());
  return pids;
}

void require_gone(const std::vector<pid_t>& pids) {
  eventually("the ranks to be gone", [&] { return std::none_of(pids.begin(), pids.end(), is_alive); });
}

void check_replacing_worker_a(const std::string& successor) {
  TestCluster cluster(kQuickHeartbeats);
  cluster.start_worker("a", 4);
  cluster.start_worker("b", 4);
  const JobFolder job;
  const std::string id = cluster.submit(job, kLongJob);
  const std::vector<pid_t> ranks = pids_on(cluster.running(id), "a");
  eventually("step 10", [&] { return job.last_step() >= 10; });
  cluster.worker("a").signal(SIGKILL);
  require_gone(ranks);

  if (successor != "a") {
    eventually("the node to be lost", [&] { return cluster.query({"nodes"})[0]["state"] == "lost"; });
    eventually("the job to wait", [&] { return cluster.status(id)["state"] == "restarting"; });
    CHECK_THAT(cluster.status(id)["reason"].get<std::string>(), has("needs 8 CPU slots") && has("have 4"));
  }
  cluster.start_worker(successor, 4);

  const Json status = cluster.finish(id);
  REQUIRE(status["state"] == "succeeded");
  REQUIRE(status["failures"].size() == 1);
  CHECK(status["failures"][0]["cause"] == "node_lost");
  CHECK(status["failures"][0]["node"] == "a");
  check_finished_alike(job);
}

}  // namespace

TEST_CASE("after SIGKILL of a rank the job finishes bit-identically") {
  TestCluster cluster;
  cluster.start_worker("a", 4);
  cluster.start_worker("b", 4);
  const JobFolder job;
  const std::string id = cluster.submit(job, kLongJob);
  const pid_t victim = cluster.running(id)["ranks"][5]["pid"];
  eventually("step 10", [&] { return job.last_step() >= 10; });
  kill(victim, SIGKILL);

  const Json status = cluster.finish(id);
  REQUIRE(status["state"] == "succeeded");
  CHECK(status["restarts"] == 1);
  REQUIRE(status["failures"].size() == 1);
  const Json& failure = status["failures"][0];
  CHECK(Json{failure["attempt"], failure["rank"], failure["node"], failure["cause"]} ==
        Json{0, 5, "b", "signal"});
  CHECK_THAT(failure["detail"].get<std::string>(), has("SIGKILL"));
  check_finished_alike(job);
}

TEST_CASE("after SIGKILL of a worker the job finishes bit-identically on another node") {
  check_replacing_worker_a("c");
}

TEST_CASE("after SIGKILL of a worker the job finishes bit-identically once it is back") {
  check_replacing_worker_a("a");
}

TEST_CASE("a silent worker loses its job, and its ranks commit nothing when they wake") {
  TestCluster cluster(kQuickHeartbeats);
  cluster.start_worker("a", 1);
  const JobFolder job;
  const std::string id =
      cluster.submit(job, {kEndless, "fault_tolerance={checkpoint_every: 50, keep_checkpoints: 1}"});
  const pid_t old_rank = cluster.running(id)["ranks"][0]["pid"];
  cluster.worker("a").signal(SIGSTOP);
  kill(old_rank, SIGSTOP);
  cluster.start_worker("b", 1);
  CHECK(cluster.running(id, 1)["failures"][0]["cause"] == "node_lost");

  kill(old_rank, SIGCONT);  // its worker still sleeps, so only the fence in the output folder can stop it
  require_gone({old_rank});
  cluster.worker("a").signal(SIGCONT);
  eventually("the node to return", [&] { return cluster.query({"nodes"})[0]["state"] == "ready"; });
  cluster.call({"cancel", id});
  CHECK(cluster.finish(id)["attempt"] == 1);
  CHECK(job.checkpoints() == Words{fmt::format("step-{:08}-gen-2", job.last_step())});
}

TEST_CASE("restarts stop at max_restarts, counted over the whole job") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  cluster.start_worker("b", 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(2, 1, 1, {kEndless, "fault_tolerance.max_restarts=2"}));
  for (int attempt = 0; attempt < 3; ++attempt)
    kill(cluster.running(id, attempt)["ranks"][attempt % 2]["pid"], SIGKILL);
  const Json status = cluster.finish(id);
  CHECK(status["state"] == "failed");
  CHECK_THAT(status["reason"].get<std::string>(), has("max_restarts is 2"));
  REQUIRE(status["failures"].size() == 3);
  for (int attempt = 0; attempt < 3; ++attempt) CHECK(status["failures"][attempt]["rank"] == attempt % 2);
  CHECK_THAT(cluster.call({"logs", id, "--attempt", "2"}).out,
             has("[rank 1, attempt 2] ") && !has("attempt 1]"));
}

TEST_CASE("a cancel kills a rank that outlasts the grace period") {
  TestCluster cluster;
  cluster.start_bad_worker("a", 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, {kEndless, "fault_tolerance.grace_period=200ms"});
  cluster.running(id);
  require_more_steps(job);
  const pid_t rank = cluster.status(id)["ranks"][0]["pid"];
  cluster.write("a/stuck-disk", "");
  cluster.call({"cancel", id});
  eventually("the rank's end", [&] { return !is_alive(rank); });
  fs::remove(cluster / "a/stuck-disk");
  CHECK_THAT(cluster.finish(id)["reason"].get<std::string>(), has("grace period ran out"));
}

TEST_CASE("ranks outlive the coordinator, and a cancel outlives it too") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(1, 2, 1, {kEndless}));
  const std::vector<pid_t> ranks = pids_on(cluster.running(id), "a");
  Process waiter("tlcoord", cluster.with_config({"wait", id}));
  eventually("the waiter to attach", [&] { return !waiter.out().empty(); });

  cluster.coordinator().signal(SIGKILL);
  require_more_steps(job);
  const int64_t step = job.last_step();
  cluster.start_coordinator();
  eventually("fresh progress", [&] { return cluster.status(id)["step"] > step; });
  CHECK(pids_on(cluster.running(id), "a") == ranks);

  REQUIRE(cluster.call({"cancel", id}).code == 0);
  cluster.start_coordinator();
  CHECK(cluster.finish(id)["state"] == "cancelled");
  CHECK(waiter.wait().code == 1);
}

TEST_CASE("ranks save and stop once they have been orphans for --orphan-timeout") {
  TestCluster cluster({"--heartbeat-interval", "100ms"});
  cluster.start_worker("a", 1, {"--orphan-timeout", "3s"});
  const JobFolder job;
  const std::string id = cluster.submit(job, {kEndless, "fault_tolerance.max_restarts=0"});
  const std::vector<pid_t> ranks = pids_on(cluster.running(id), "a");
  cluster.coordinator().signal(SIGKILL);
  require_gone(ranks);
  CHECK(job.checkpoints() == Words{fmt::format("step-{:08}-gen-1", job.last_step())});
  cluster.start_coordinator();
  CHECK(cluster.running(id, 1)["failures"].empty());
}

TEST_CASE("stopping and starting both daemons costs a job no step and no restart") {
  TestCluster cluster({"--heartbeat-timeout", "1m"});
  cluster.start_worker("a", 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, {kEndless, "fault_tolerance.max_restarts=0"});
  cluster.running(id);
  require_more_steps(job);
  for (Process* daemon : {&cluster.coordinator(), &cluster.worker("a")}) {
    daemon->signal(SIGTERM);
    CHECK(daemon->wait().code == 0);
  }
  const int64_t step = job.last_step();
  cluster.start_coordinator();
  cluster.start_worker("a", 1);
  const Json status = cluster.running(id, 1);
  CHECK(status["failures"].empty());
  CHECK(status["notices"].back() == fmt::format("resuming from the checkpoint of step {}", step));
}

TEST_CASE("ranks that never start end the attempt after communication.timeout") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  cluster.start_worker("b", 1).signal(SIGSTOP);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(2, 1, 1, {"communication.timeout=50ms"}));
  eventually("rank 0 to give up", [&] {
    return cluster.call({"logs", id}).out.find("not all ranks had started") != std::string::npos;
  });
}

TEST_CASE("SIGTERM to a worker moves its job without losing a step or a restart") {
  TestCluster cluster;
  for (const char* name : {"a", "b", "c"}) cluster.start_worker(name, 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(1, 1, 2, {kEndless, "fault_tolerance.max_restarts=0"}));
  cluster.running(id);
  require_more_steps(job);
  cluster.worker("a").signal(SIGTERM);
  CHECK(cluster.worker("a").wait().code == 0);
  CHECK(cluster.running(id, 1)["failures"].empty());
  require_more_steps(job);
  cluster.call({"cancel", id});
  cluster.finish(id);
  CHECK(std::ssize(job.lines()) == job.last_step());
}

TEST_CASE("a loss that is not finite fails the job at once, and poisons no checkpoint") {
  const JobFolder job;
  const Result result = job.try_run(
      layout(2, 1, 2, {"train.optimizer={lr: 1e30, grad_clip: 0}", "fault_tolerance.checkpoint_every=1"}));
  CHECK(result.code == 1);
  CHECK_THAT(result.err, has("step 2 is not finite") && !has("attempt 0 failed"));
  CHECK(job.checkpoints() == Words{"step-00000001-gen-1.diverged"});

  const JobFolder overflowing;  // the update itself overflows, though that step's loss is finite
  const Result second = overflowing.try_run(
      {"train.optimizer={lr: 1e38, weight_decay: 1000}", "fault_tolerance.checkpoint_every=1"});
  CHECK_THAT(second.err, has("is not finite after step 1"));
  CHECK(!path_exists(overflowing.checkpoint("step-00000001-gen-1")));
}

}  // namespace tlcoord::test
