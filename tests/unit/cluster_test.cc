// The coordinator's core, as transcripts of events.

#include "tests/support/catch.h"
#include "tests/unit/transcript.h"

namespace tlcoord::test {

TEST_CASE_METHOD(Transcript, "ranks go to as few nodes as can be, with tensor groups whole") {
  join("a", 3);
  join("b", 5);
  join("c", 2);
  SECTION("plain") { CHECK(placement(submit({"parallel.dp=7"})) == "bbbbbaa"); }
  SECTION("tensor groups") { CHECK(placement(submit({"parallel={dp: 4, tp: 2}"})) == "bbbbaacc"); }
  SECTION("split only if they must") {
    CHECK(placement(submit({"parallel={dp: 5, tp: 2}"})) == "bbbbbaaacc");
  }
  SECTION("ranks_per_node") {
    CHECK(placement(submit({"parallel.dp=5", "resources.ranks_per_node=2"})) == "bbaac");
  }
  SECTION("named nodes") { CHECK(placement(submit({"parallel.dp=4", "resources.nodes=[c, a]"})) == "aaac"); }
  SECTION("threads take slots") {
    CHECK(placement(submit({"parallel.dp=4", "resources.threads_per_rank=2"})) == "bbac");
  }
  SECTION("automatic threads take what is free") {
    CHECK(status(submit({"parallel.dp=2", "resources.threads_per_rank=auto"})).ranks(0).threads() == 2);
    CHECK(cluster.nodes().nodes(1).free_cpu_slots() == 1);
  }
}

TEST_CASE_METHOD(Transcript, "a job that an idle cluster could not hold is refused and leaves no trace") {
  join("a", 4, 700 << 10);
  CHECK_THROWS_WITH(submit({"parallel.dp=5"}), has("needs 5 CPU slots") && has("have 4 on 1 node"));
  CHECK_THROWS_WITH(submit({"parallel={dp: 2, zero: 0}"}),
                    has("do not fit on workers with at most 700.0 KiB") && has("would work: dp 1"));
  CHECK_THROWS_WITH(submit({"resources.nodes=b"}), has("on b"));
  CHECK(cluster.jobs().empty());
  CHECK(effects.store_jobs.empty());
  CHECK(status(submit({})).plan().micro_batch_size() < 10);  // shrunk to the node's memory
}

TEST_CASE_METHOD(Transcript,
                 "the queue goes by priority, then age, and small jobs do not starve a large one") {
  join("a", 2);
  const std::string running = submit({});
  const std::string large = submit({"parallel.dp=2"});
  const std::string small = submit({});
  CHECK_THAT(status(small).reason(), has("behind a job"));
  const std::string urgent = submit({"priority=1"});
  CHECK(state(urgent) == "starting");
  exit(running, 0, {});
  CHECK(state(small) == "queued");
  exit(urgent, 0, {});
  CHECK(state(large) == "starting");
  cancel(small);
  CHECK(state(small) == "cancelled");
}

TEST_CASE_METHOD(Transcript, "a repeated submit makes one job") {
  join("a", 2);
  CHECK(submit({}, "once") == submit({}, "once"));
  CHECK(cluster.jobs().size() == 1);
}

TEST_CASE_METHOD(Transcript, "the root cause is the rank that died, though a peer's error came first") {
  for (const char* name : {"a", "b", "c"}) join(name, 1);
  const std::string job = submit({"parallel.dp=3"});
  exit(job, 0, exit_reason(v1::ExitReason::PEER));
  CHECK(cluster.assignment_for("b").attempts(0).goal() == v1::GOAL_RUN);
  exit(job, 2, killed());
  CHECK(cluster.assignment_for("b").attempts(0).goal() == v1::GOAL_KILL);
  CHECK(status(job).attempt() == 0);  // rank 1 still holds its slot
  exit(job, 1, killed(true));
  REQUIRE(status(job).failures_size() == 1);
  CHECK(status(job).failures(0).rank() == 2);
  CHECK(cluster.assignment_for("b").attempts(0).id().number() == 1);

  exit(job, 1, killed(), 0);  // a late repeat from the old attempt
  CHECK(cluster.assignment_for("b").attempts(0).goal() == v1::GOAL_RUN);
}

TEST_CASE_METHOD(Transcript, "the wait for a root cause survives a restart of the coordinator") {
  for (const char* name : {"a", "b"}) join(name, 1);
  const std::string job = submit({"parallel.dp=2"});
  pass(1s);
  exit(job, 0, exit_reason(v1::ExitReason::PEER));
  cluster =
      Cluster({"cluster", 2, {cluster.job(job).record()}, {cluster.node("a"), cluster.node("b")}}, {}, now);
  pass(1s);
  CHECK(cluster.assignment_for("b").attempts(0).goal() == v1::GOAL_KILL);
}

TEST_CASE_METHOD(Transcript, "the core only asks for plans, and takes other events meanwhile") {
  v1::SubmitRequest request;
  request.set_wait_for_workers(true);
  *request.mutable_job() = small_job({"parallel=auto", "resources={world_size: 2, threads_per_rank: 1}"});
  const std::string job = send(request);
  v1::WorkerReport hello;
  hello.mutable_node()->set_name("a");
  hello.mutable_node()->set_incarnation("first");
  hello.mutable_node()->set_cpu_slots(2);
  hello.mutable_node()->set_memory_bytes(1 << 30);
  cluster.report(hello, now, effects);
  v1::ErrandReport& prepared = *hello.add_errands();
  *prepared.mutable_id() = cluster.assignment_for("a").errands(0).id();
  prepared.mutable_result()->set_outcome(v1::ErrandResult::DONE);
  cluster.report(hello, now, effects);
  REQUIRE(effects.plans.size() == 1);
  CHECK(status(job).reason() == "being planned");
  cancel(job);
  CHECK(state(job) == "cancelled");
  CHECK(!status(job).has_plan());
}

TEST_CASE_METHOD(Transcript, "only failures in a row with no progress back off") {
  join("a", 1);
  const std::string job = submit({"fault_tolerance.max_restarts=9"});
  const auto wait_after_failure = [&] {
    const int attempt = status(job).attempt();
    const Time failed_at = now;
    exit(job, 0, killed());
    while (status(job).attempt() == attempt) pass(250ms);
    return std::chrono::floor<Milliseconds>(now - failed_at).count();
  };
  for (const int64_t expected : {0, 250, 500, 1000}) CHECK(wait_after_failure() == expected);
  pass(61s);
  for (const int64_t expected : {0, 0, 250}) CHECK(wait_after_failure() == expected);
}

TEST_CASE_METHOD(Transcript, "a failure stays on record when the time limit or a cancel overtakes it") {
  join("a", 2);
  const std::string job = submit({"parallel.dp=2", "time_limit=1s"});
  exit(job, 1, killed());
  SECTION("time limit") { pass(2s); }
  SECTION("cancel") { cancel(job); }
  exit(job, 0, killed(true));
  CHECK(state(job) == "cancelled");
  CHECK((status(job).failures_size() == 1 && status(job).attempt() == 0));
}

TEST_CASE_METHOD(Transcript, "a crash during a drain is on record, and its restart is free") {
  for (const char* name : {"a", "b"}) join(name, 1);
  const std::string job = submit({"fault_tolerance.max_restarts=0"});
  v1::DrainRequest request;
  request.set_node("a");
  request.set_drained(true);
  cluster.drain(request, now, effects);
  exit(job, 0, killed());
  CHECK(placement(job) == "b");
  CHECK(status(job).failures_size() == 1);
}

TEST_CASE_METHOD(Transcript, "an elastic job grows into the capacity that a queued job leaves") {
  join("a", 1);
  const std::string elastic = submit({"resources.world_size={min: 1, max: 4}"});
  submit({"output=/other"});
  join("b", 4);
  CHECK_THAT(status(elastic).reason(), has("it can grow to 4 ranks"));
}

TEST_CASE_METHOD(Transcript, "a job that must have snapshots avoids a node without memory for them") {
  join("a", 1, 1 << 30, 1 << 30);
  const std::string job =
      submit({"resources.world_size={min: 1, max: 2}", "fault_tolerance.snapshot_every=5"});
  join("b", 2);
  CHECK_THAT(status(job).reason(), !has("grow"));
  exit(job, 0, killed());
  CHECK(status(job).attempt() == 1);
  CHECK(placement(job) == "a");
}

TEST_CASE_METHOD(Transcript, "a restart waits for a node that may hold the only snapshot, until it is lost") {
  for (const char* name : {"a", "b"}) join(name, 1, 1 << 30, 1 << 30);
  const std::string job = submit({});
  cluster.disconnect("b", now, effects);
  exit(job, 0, killed());
  CHECK_THAT(status(job).reason(), has("waiting to hear from b"));
  pass(6s, "b");
  CHECK(status(job).attempt() == 1);
}

TEST_CASE_METHOD(Transcript, "running out of memory is named on the worker's evidence") {
  join("a", 1);
  const std::string job = submit({});
  v1::RankExit starved = killed();
  starved.set_out_of_memory(true);
  exit(job, 0, starved);
  CHECK_THAT(status(job).failures(0).detail(), has("out of memory (OOM)"));
}

TEST_CASE_METHOD(Transcript, "bad input is not retried, and a final state never changes") {
  join("a", 1);
  const std::string job = submit({});
  exit(job, 0, exit_reason(v1::ExitReason::BAD_INPUT));
  CHECK(state(job) == "failed");
  cancel(job);
  exit(job, 0, {});
  pass(10s, "a");
  CHECK(state(job) == "failed");
  CHECK(status(job).restarts() == 0);
}

TEST_CASE_METHOD(Transcript, "an attempt that lasts forgive_after resets the count of restarts") {
  join("a", 1);
  const std::string job = submit({"fault_tolerance={max_restarts: 1, forgive_after: 1m}"});
  exit(job, 0, killed());
  pass(1min);
  exit(job, 0, killed());
  CHECK(state(job) == "restarting");
  pass(59s);
  exit(job, 0, killed());
  CHECK(state(job) == "failed");
}

TEST_CASE_METHOD(Transcript,
                 "a node is lost after the heartbeat timeout, and not for the coordinator's own stall") {
  join("a", 1);
  join("b", 1);
  const std::string job = submit({});
  now += 1min;
  cluster.tick(now, effects);
  pass(5s, "a");
  CHECK(placement(job) == "a");
  pass(1ms, "a");
  CHECK(placement(job) == "b");
  CHECK(status(job).failures(0).cause() == v1::CAUSE_NODE_LOST);
  pass(1s);
  CHECK(cluster.assignment_for("a").attempts().empty());
}

TEST_CASE_METHOD(Transcript,
                 "two workers with copies of one state folder do not displace each other for ever") {
  join("a", 1);
  nodes["a"].set_incarnation("copy");
  report("a", {});
  nodes["a"].set_incarnation("first");
  CHECK_THROWS_WITH(report("a", {}), has("already connected"));
}

TEST_CASE_METHOD(Transcript, "a late report from two restarts ago does not displace the worker") {
  join("a", 1);
  for (const char* incarnation : {"second", "third"}) {
    nodes["a"].set_incarnation(incarnation);
    report("a", {});
  }
  nodes["a"].set_incarnation("first");
  CHECK_THROWS_WITH(report("a", {}), has("already connected"));
}

TEST_CASE("the rendezvous store is write-once and wakes those who wait") {
  RendezvousStore store;
  std::set<std::string> told;
  v1::Rendezvous wanting;
  wanting.add_wants("key");
  store.update("a", wanting, told);
  for (const char* value : {"first", "second"}) {
    v1::Rendezvous putting;
    (*putting.mutable_puts())["key"] = value;
    store.update("b", putting, told);
  }
  CHECK(told == std::set<std::string>{"a"});
  v1::AttemptAssignment assignment;
  store.answer("a", assignment);
  CHECK(assignment.rendezvous_values().at("key") == "first");
}

}  // namespace tlcoord::test
