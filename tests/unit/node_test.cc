// The worker's core, as transcripts of events.

#include "worker/core/node.h"

#include <csignal>

#include "proto/job.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "tests/support/catch.h"

namespace tlcoord::test {
namespace {

using namespace std::chrono_literals;

class Worker {
 public:
  // Assigns one rank of `attempt`, or nothing for -1.
  NodeEffects assign(int attempt, v1::Goal goal = v1::GOAL_RUN, int term = 2) {
    v1::Assignment assignment;
    assignment.set_cluster("cluster");
    assignment.set_term(term);
    assignment.set_sequence(++assignments);
    assignment.set_heartbeat_interval_ms(1000);
    assignment.set_heartbeat_timeout_ms(5000);
    assignment.set_progress_interval_ms(100);
    if (attempt >= 0) {
      v1::AttemptAssignment& part = *assignment.add_attempts();
      part.mutable_id()->set_number(attempt);
      part.set_goal(goal);
      part.set_rank_count(1);
      part.mutable_signals()->Add(signals.begin(), signals.end());
      part.mutable_job()->mutable_fault_tolerance()->set_grace_period_ms(30'000);
      part.mutable_job()->mutable_fault_tolerance()->set_is_grace_automatic(is_grace_automatic);
    }
    node.assigned(assignment, now);
    return node.decide(now);
  }

  NodeEffects after(Milliseconds time) { return node.decide(now += time); }

  NodeEffects die(int attempt) {
    v1::RankExit exit;
    exit.set_signal(SIGKILL);
    node.exited({{.number = attempt}, 0}, exit);
    return node.decide(now);
  }

  static int signal_in(const NodeEffects& effects) {
    return effects.stop.empty() ? 0 : effects.stop[0].second.signal();
  }

  bool is_grace_automatic = false;
  int assignments = 0;
  std::vector<int> signals;
  Time now;
  Node node{{}, 10min, now};
};

}  // namespace

TEST_CASE_METHOD(Worker, "a repeated assignment starts a rank once, even after it has ended") {
  CHECK(assign(0).start.size() == 1);
  CHECK(assign(0).start.empty());
  CHECK(!die(0).report->attempts(0).ranks(0).exit().killed_by_worker());
  CHECK(assign(0).start.empty());
}

TEST_CASE_METHOD(Worker, "a rank that downloads is not idle, and has not begun") {
  assign(0);
  v1::FromRank message;
  (*message.mutable_rendezvous()->mutable_puts())["key"] = "for a peer";
  node.heard({{.number = 0}, 0}, message);
  after(1s);
  message.mutable_progress()->set_summary("downloading");
  node.heard({{.number = 0}, 0}, message);
  const v1::AttemptReport report = after(1s).report->attempts(0);
  CHECK(report.ranks(0).activity().idle_ms() == 0);
  CHECK(!report.ranks(0).activity().has_reported());
  CHECK(report.rendezvous().puts().size() == 1);
  CHECK(after(1s).report->attempts(0).ranks(0).activity().idle_ms() == 1000);
}

TEST_CASE_METHOD(Worker, "a new attempt waits until the ranks of one written off are gone") {
  assign(0);
  const NodeEffects replaced = assign(1);
  CHECK(signal_in(replaced) == SIGKILL);
  CHECK(replaced.start.empty());
  CHECK(die(0).start.at(0).attempt().number() == 1);
}

TEST_CASE_METHOD(Worker, "a stop is one SIGTERM, then SIGKILL after the grace period") {
  assign(0);
  CHECK(signal_in(assign(0, v1::GOAL_STOP)) == SIGTERM);
  CHECK(signal_in(after(29s)) == 0);
  CHECK(signal_in(after(1s)) == SIGKILL);
  CHECK(die(0).report->attempts(0).ranks(0).exit().killed_by_worker());
}

TEST_CASE_METHOD(Worker, "an automatic grace period lasts while the rank makes progress") {
  is_grace_automatic = true;
  assign(0);
  CHECK(signal_in(assign(0, v1::GOAL_STOP)) == SIGTERM);
  v1::FromRank message;
  for (int second = 0; second < 7200; ++second) {
    message.mutable_progress()->set_step(second / 600);
    if (second % 600 == 0) node.heard({}, message);
    REQUIRE(signal_in(after(1s)) == 0);
  }
  int idle_seconds = 600;
  while (signal_in(after(1s)) != SIGKILL) REQUIRE(++idle_seconds <= 3600);
}

TEST_CASE_METHOD(Worker, "an attempt that is stopped before it starts reports its ranks as ended") {
  const NodeEffects effects = assign(0, v1::GOAL_STOP);
  CHECK(effects.start.empty());
  CHECK(effects.report->attempts(0).ranks(0).has_exit());
}

TEST_CASE_METHOD(Worker, "an assignment from an earlier term is ignored") {
  assign(0);
  CHECK(signal_in(assign(-1, v1::GOAL_RUN, 1)) == 0);
  CHECK(signal_in(assign(-1, v1::GOAL_RUN, 3)) == SIGKILL);
}

TEST_CASE_METHOD(Worker, "a pause of the worker, or one that a user asked for, is not held against a rank") {
  const auto idle_ms_after = [&](Milliseconds time) {
    return after(time).report->attempts(0).ranks(0).activity().idle_ms();
  };
  assign(0);
  after(0s);
  CHECK(idle_ms_after(1s) == 1000);
  CHECK(idle_ms_after(1min) == 2000);
  signals.push_back(SIGSTOP);
  assign(0);
  CHECK(idle_ms_after(1s) == 2000);
  signals.push_back(SIGCONT);
  assign(0);
  CHECK(idle_ms_after(1s) == 3000);
}

TEST_CASE_METHOD(Worker, "silence brings heartbeats, then a new connection, then the end of the ranks") {
  assign(0);
  CHECK(!after(999ms).report);
  CHECK(after(1ms).report);
  CHECK(!after(4s).reconnect);
  CHECK(after(1ms).reconnect);
  CHECK(signal_in(after(9min)) == 0);
  CHECK(signal_in(after(1min)) == SIGTERM);
}

}  // namespace tlcoord::test
