// The two cores' decisions on survivors, the engine's spares, and dead nodes.

#include "common/base/gpus.h"
#include "proto/job/fault_tolerance.proto.h"
#include "tests/support/catch.h"
#include "tests/unit/transcript.h"
#include "worker/core/node.h"

namespace tlcoord::test {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

v1::RankExit survivor(int64_t step = 9) {
  v1::RankExit exit = exit_reason(v1::ExitReason::PEER);
  exit.mutable_survivor()->set_step(step);
  exit.mutable_survivor()->set_model_shards(1);
  return exit;
}

v1::NodeInfo two_gpus() {
  v1::NodeInfo info;
  for (int id = 0; id < 2; ++id) {
    v1::Gpu& gpu = *info.add_gpus();
    gpu.set_id(id);
    gpu.set_selector(std::to_string(id));
    gpu.set_memory_bytes(80 * kGiB);
  }
  return info;
}

// A worker with a job of two ranks.
class GpuWorker {
 public:
  GpuWorker() {
    assignment.set_cluster("cluster");
    assignment.set_heartbeat_interval_ms(1000);
    assignment.set_heartbeat_timeout_ms(5000);
    assignment.add_jobs_with_spares("job-1");
    add_attempt("job-1", 0);
  }

  v1::AttemptAssignment& add_attempt(const std::string& job, int number) {
    v1::AttemptAssignment& part = *assignment.add_attempts();
    part.mutable_id()->set_job(job);
    part.mutable_id()->set_number(number);
    part.set_rank_count(2);
    for (const int id : {0, 1}) part.add_gpu_ids(id);
    *part.mutable_job() = small_job({});
    part.mutable_plan()->add_stages()->mutable_memory()->set_total(10 * kGiB);
    return part;
  }

  NodeEffects assign() {
    assignment.set_sequence(assignment.sequence() + 1);
    node.assigned(assignment, now);
    return node.decide(now);
  }

  NodeEffects fail() {
    assignment.mutable_attempts(0)->set_goal(v1::GOAL_KILL);
    assignment.mutable_attempts(0)->set_has_failed(true);
    return assign();
  }

  // Rank 0 survives attempt 0, and the job then waits.
  void leave_one_survivor() {
    assign();
    fail();
    REQUIRE(node.survived(rank(0), survivor()));
    node.exited(rank(1), killed());
    assignment.clear_attempts();
    assign();
  }

  std::vector<v1::RankStart> spares_once_running() {
    assign();
    v1::FromRank message;
    message.mutable_progress()->set_phase(v1::PHASE_STEP);
    node.heard(rank(0), message);
    REQUIRE(node.decide(now).start_spares.empty());
    return node.decide(now += 1s).start_spares;
  }

  static RankKey rank(int number) { return {{.job = "job-1"}, number}; }

  v1::Assignment assignment;
  Time now;
  Node node{two_gpus(), 10min, now};
};

// A job of one rank on each of a and b, with c idle.
class TwoOfThree : public Transcript {
 public:
  TwoOfThree() {
    for (const char* name : {"a", "b", "c"}) join(name, 1, kGiB, kGiB);
    job = submit({"parallel={dp: 2}"});
    REQUIRE(placement(job) == "ab");
    answer_probes(PortState::kOpen);
  }

  void answer_probes(PortState state) {
    for (const PortProbe& probe : std::exchange(effects.probes, {}))
      cluster.probed(probe, state, now, effects);
  }

  std::string job;
};

}  // namespace

TEST_CASE_METHOD(GpuWorker,
                 "after a failure ranks are told to abort, and killed if they do not answer in time") {
  assign();
  const NodeEffects told = fail();
  CHECK((told.send.size() == 2 && told.send[0].second.abort() && told.stop.empty()));
  CHECK(node.survived(rank(0), survivor()));
  CHECK(node.decide(now += 9s).stop.empty());
  const NodeEffects late = node.decide(now += 1s);
  CHECK((late.stop.size() == 1 && late.stop[0].first == rank(1) && late.stop[0].second.signal() == SIGKILL));
  CHECK_FALSE(node.survived(rank(1), survivor()));
}

TEST_CASE_METHOD(GpuWorker, "the culprit of a stall is killed at once") {
  assign();
  assignment.mutable_attempts(0)->set_culprit(0);
  const NodeEffects effects = fail();
  CHECK((effects.stop.size() == 1 && effects.stop[0].first == rank(0) && effects.send.size() == 1));
}

TEST_CASE_METHOD(GpuWorker, "a survivor runs only the next attempt of its job, on the same GPUs") {
  const auto [job, number, first_gpu, is_used] = GENERATE(table<std::string, int, int, bool>(
      {{"job-1", 1, 0, true}, {"job-1", 2, 0, false}, {"job-1", 1, 1, false}, {"job-2", 1, 0, false}}));
  leave_one_survivor();
  v1::AttemptAssignment& next = add_attempt(job, number);
  next.set_gpu_ids(0, first_gpu);
  next.set_gpu_ids(1, 1 - first_gpu);
  const NodeEffects effects = assign();
  CHECK(effects.kill_survivors.empty() == is_used);
  CHECK(effects.start.empty() == !is_used);  // its GPU is not free until it has exited
  CHECK(node.decide(now += 10s).report->attempts(0).notices().empty() == is_used);
  node.survivor_exited({"job-1", 0});
  CHECK(node.decide(now).start.empty() == is_used);
}

TEST_CASE_METHOD(GpuWorker, "survivors go when their job will not come back, or the coordinator stays away") {
  leave_one_survivor();
  if (GENERATE(true, false)) {
    assignment.clear_jobs_with_spares();
    CHECK(assign().kill_survivors.size() == 1);
  } else {
    CHECK(node.decide(now += 9min).kill_survivors.empty());
    CHECK(node.decide(now += 1min).kill_survivors.size() == 1);
  }
}

TEST_CASE_METHOD(GpuWorker, "a health check leaves a survivor's GPU alone") {
  leave_one_survivor();
  v1::CheckOrders& orders = *assignment.add_errands()->mutable_check();
  for (const char* selector : {"0", "1"}) orders.add_gpus()->set_selector(selector);
  const v1::CheckOrders check = assign().start_errands.at(0).check();
  CHECK((check.gpus(0).is_in_use() && !check.gpus(1).is_in_use()));
}

TEST_CASE_METHOD(GpuWorker,
                 "a spare gets a GPU context only where the plan leaves room, and gives it up to others") {
  const bool has_room = GENERATE(true, false);
  if (!has_room)
    assignment.mutable_attempts(0)->mutable_plan()->mutable_stages(0)->mutable_memory()->set_total(
        usable_gpu_memory(80 * kGiB) - kGiB / 2);
  const std::vector<v1::RankStart> spares = spares_once_running();
  REQUIRE(spares.size() == 1);
  CHECK(spares[0].engine_spare() ==
        (has_room ? v1::ENGINE_SPARE_WITH_GPU_CONTEXT : v1::ENGINE_SPARE_WITH_LIBRARIES));
  for (const int number : {0, 1}) node.exited(rank(number), killed());
  assignment.clear_attempts();
  add_attempt("job-2", 0);
  CHECK(assign().dismiss_spares.size() == (has_room ? 1 : 0));
}

TEST_CASE_METHOD(TwoOfThree, "a dead node's ranks move at once, and the others keep their places") {
  cluster.disconnect("a", now, effects);
  CHECK(effects.probes.empty());
  exit(job, 1, survivor());
  answer_probes(PortState::kRefusing);
  CHECK(placement(job) == "cb");
  CHECK(status(job).failures(0).cause() == v1::CAUSE_NODE_LOST);
  CHECK_FALSE(cluster.node("a").lost());
}

TEST_CASE_METHOD(TwoOfThree, "a restart without a survivor's state waits for the snapshot on a dead node") {
  cluster.disconnect("a", now, effects);
  exit(job, 1, survivor(0));
  answer_probes(PortState::kRefusing);
  CHECK_THAT(status(job).reason(), has("waiting to hear from a"));
  pass(6s, "a");
  CHECK(placement(job) == "cb");
}

TEST_CASE_METHOD(TwoOfThree, "with any sign of its death missing, a node has until the heartbeat timeout") {
  const std::string missing = GENERATE("stream", "reset", "refusal", "other cause", "stays away");
  INFO(missing);
  if (missing != "stream") cluster.disconnect("a", now, effects);
  if (missing != "reset") exit(job, 1, missing == "other cause" ? killed() : survivor());
  if (missing == "stays away") report("a", {});
  for (int tick = 0; tick < 9; ++tick) {
    answer_probes(missing == "refusal" ? PortState::kSilent : PortState::kRefusing);
    pass(500ms, "a");
  }
  CHECK(cluster.job(job).record().attempt().allocations(0).lost_reason().empty());
  CHECK(status(job).attempt() == 0);
}

TEST_CASE_METHOD(Transcript,
                 "a waiting job keeps its survivors, but not on a drained node or if it keeps failing") {
  for (const char* name : {"a", "b"}) join(name, 1);
  const std::string job = submit({"parallel={dp: 2}"});
  const auto is_kept_on_b = [&] { return !cluster.assignment_for("b").jobs_with_spares().empty(); };
  exit(job, 1, survivor());
  if (GENERATE(true, false)) {
    pass(6s, "a");
    REQUIRE(is_kept_on_b());
    v1::DrainRequest request;
    request.set_node("b");
    request.set_drained(true);
    cluster.drain(request, now, effects);
  } else {
    exit(job, 0, killed());
    REQUIRE(is_kept_on_b());
    exit(job, 1, survivor());
    exit(job, 0, killed());
  }
  CHECK_FALSE(is_kept_on_b());
}

TEST_CASE_METHOD(Transcript,
                 "a job stays on a failed node for its survivors, unless it has just failed there before") {
  for (const char* name : {"a", "b"}) join(name, 2);
  const std::string job =
      submit({"parallel={dp: 2}", "fault_tolerance={forgive_after: 1m, max_restarts: 9}"});
  for (const auto& [calm, expected] : {std::pair(0s, "aa"), {90s, "aa"}, {1s, "bb"}}) {
    pass(calm);
    exit(job, 0, killed());
    exit(job, 1, survivor());
    pass(1s);
    CHECK(placement(job) == expected);
  }
}

TEST_CASE_METHOD(Transcript, "a port that has never been open is no sign of a worker's death") {
  for (const char* name : {"a", "b", "c"}) join(name, 1);
  const std::string job = submit({"parallel={dp: 2}"});
  cluster.disconnect("a", now, effects);
  exit(job, 1, survivor());
  for (const PortProbe& probe : std::exchange(effects.probes, {}))
    cluster.probed(probe, PortState::kRefusing, now, effects);
  CHECK(status(job).attempt() == 0);
}

TEST_CASE_METHOD(Transcript, "as an elastic job shrinks, nodes keep their pipeline stages") {
  for (const char* name : {"a", "b", "c", "d"}) join(name, 1);
  const std::string job = submit({"parallel={pp: 2}", "resources.world_size={min: 2, max: 4}"});
  REQUIRE(placement(job) == "abcd");
  for (const int rank : {0, 2, 3}) exit(job, rank, survivor());
  pass(6s, "b");
  CHECK(placement(job) == "ad");
}

}  // namespace tlcoord::test
