#include "coordinator/core/root_cause.h"

#include <algorithm>

#include "common/base/process.h"
#include "common/base/text.h"
#include "proto/attempt.proto.h"
#include "proto/rank.proto.h"
#include "proto/stacks.proto.h"

namespace tlcoord {
namespace {

// How much a rank's end explains, most first.
enum class Blame { kFault, kStopped, kWasFailing, kConsequence, kKilledByUs, kNone };

Blame blame_of(const v1::AttemptRecord& attempt, int rank) {
  if (!attempt.ranks(rank).has_exit())
    return allocation_of(attempt, rank).lost_reason().empty() ? Blame::kNone : Blame::kFault;
  const v1::RankExit& exit = attempt.ranks(rank).exit();
  if (exit.has_exit_reason()) {
    if (exit.exit_reason().kind() == v1::ExitReason::PEER ||
        exit.exit_reason().kind() == v1::ExitReason::STORAGE)
      return Blame::kConsequence;
    return exit.exit_reason().kind() == v1::ExitReason::STOPPED ? Blame::kStopped : Blame::kFault;
  }
  if (exit.killed_by_worker()) return exit.was_failing() ? Blame::kWasFailing : Blame::kKilledByUs;
  if (exit.code() == 0 && exit.signal() == 0) return Blame::kNone;
  return exit.blames_peer() ? Blame::kConsequence : Blame::kFault;
}

// Once one rank has timed out, others see its connections close, and may be quicker to exit.
std::optional<int> first_to_time_out(const v1::AttemptRecord& attempt) {
  for (const int rank : attempt.exit_order()) {
    const Blame blame = blame_of(attempt, rank);
    if (blame == Blame::kFault) break;
    if (blame == Blame::kConsequence && attempt.ranks(rank).exit().timed_out()) return rank;
  }
  return std::nullopt;
}

}  // namespace

const v1::Allocation& allocation_of(const v1::AttemptRecord& attempt, int rank) {
  return *std::partition_point(attempt.allocations().begin(), attempt.allocations().end(),
                               [&](const v1::Allocation& allocation) {
                                 return allocation.first_rank() + allocation.rank_count() <= rank;
                               });
}

v1::RankState state_of(const v1::AttemptRecord& attempt, int rank) {
  const v1::RankReport& report = attempt.ranks(rank);
  if (report.has_exit() && attempt.has_stall() && attempt.stall().rank() == rank)
    return v1::RANK_STATE_FAILED;
  switch (blame_of(attempt, rank)) {
    case Blame::kFault: return report.has_exit() ? v1::RANK_STATE_FAILED : v1::RANK_STATE_LOST;
    case Blame::kNone: break;
    default: return v1::RANK_STATE_STOPPED;
  }
  if (report.has_exit()) return v1::RANK_STATE_SUCCEEDED;
  return report.progress().phase() == v1::PHASE_START ? v1::RANK_STATE_STARTING : v1::RANK_STATE_RUNNING;
}

bool is_fault(const v1::AttemptRecord& attempt, int rank) { return blame_of(attempt, rank) == Blame::kFault; }

bool is_consequence(const v1::AttemptRecord& attempt, int rank) {
  return blame_of(attempt, rank) == Blame::kConsequence;
}

bool has_lost_a_peer(const v1::AttemptRecord& attempt) {
  bool has_lost_one = false;
  for (const int rank : attempt.exit_order()) {
    if (!attempt.ranks(rank).has_exit()) continue;
    if (is_fault(attempt, rank)) return false;
    const v1::RankExit& exit = attempt.ranks(rank).exit();
    has_lost_one |=
        !exit.timed_out() && (exit.blames_peer() || exit.exit_reason().kind() == v1::ExitReason::PEER);
  }
  return has_lost_one;
}

bool has_stepped(const v1::AttemptRecord& attempt) {
  return std::ranges::any_of(attempt.ranks(),
                             [](const v1::RankReport& rank) { return rank.activity().has_reported(); });
}

bool began_with_timeout(const v1::AttemptRecord& attempt) { return first_to_time_out(attempt).has_value(); }

v1::Failure report_timeout(const v1::AttemptRecord& attempt, const v1::Stall& stall) {
  const int rank = first_to_time_out(attempt).value();
  v1::Failure failure;
  failure.set_attempt(attempt.number());
  failure.set_cause(v1::CAUSE_STALLED);
  failure.set_rank(stall.has_rank() ? stall.rank() : kUnknownRank);
  failure.set_node(stall.node());
  failure.set_detail(fmt::format("rank {} timed out waiting for its peers; {}", rank,
                                 stall.detail().empty() ? "the culprit is unknown" : stall.detail()));
  if (!stall.has_rank())
    *failure.mutable_detail() += "; its log ends:\n" + attempt.ranks(rank).exit().log_tail();
  return failure;
}

bool never_started(const v1::AttemptRecord& attempt) {
  return std::ranges::all_of(attempt.ranks(), [](const v1::RankReport& rank) {
    return rank.pid() == 0 && rank.exit().killed_by_worker();
  });
}

RootCause find_root_cause(const v1::AttemptRecord& attempt) {
  for (const v1::RankReport& report : attempt.ranks()) {
    const v1::ExitReason& exit_reason = report.exit().exit_reason();
    if (exit_reason.kind() == v1::ExitReason::STORAGE && !exit_reason.message().empty())
      return {.storage_problem = exit_reason.message()};
  }
  const int rank =
      *std::min_element(attempt.exit_order().begin(), attempt.exit_order().end(),
                        [&](int a, int b) { return blame_of(attempt, a) < blame_of(attempt, b); });
  const v1::Allocation& allocation = allocation_of(attempt, rank);
  const v1::RankExit& exit = attempt.ranks(rank).exit();
  RootCause root;
  // Ranks that have since died of the stop explain nothing, but a lost node does.
  const bool is_node_lost = !attempt.ranks(rank).has_exit();
  const Blame blame = blame_of(attempt, rank);
  const bool has_own_error = attempt.have_peers_given_up() && blame == Blame::kWasFailing;
  if (attempt.has_stall() && !is_node_lost && !has_own_error) return {attempt.stall()};
  if (blame == Blame::kConsequence && began_with_timeout(attempt))
    return {report_timeout(attempt, attempt.standstill())};
  v1::Failure& failure = root.failure;
  failure.set_attempt(attempt.number());
  failure.set_rank(rank);
  failure.set_node(allocation.node());
  if (is_node_lost) {
    failure.set_cause(v1::CAUSE_NODE_LOST);
    failure.set_detail(allocation.lost_reason());
  } else if (exit.has_exit_reason()) {
    const v1::ExitReason::Kind kind = exit.exit_reason().kind();
    failure.set_cause(kind == v1::ExitReason::STOPPED ? v1::CAUSE_SIGNAL : v1::CAUSE_ERROR);
    failure.set_detail(one_line(exit.exit_reason().message()));
    root.worth_retrying = kind != v1::ExitReason::BAD_INPUT && kind != v1::ExitReason::FATAL;
  } else if (exit.was_failing()) {
    failure.set_cause(v1::CAUSE_ERROR);
    failure.set_detail("had raised an error, and was stopped before it exited; its log ends:\n" +
                       exit.log_tail());
  } else {
    failure.set_cause(exit.signal() != 0 ? v1::CAUSE_SIGNAL : v1::CAUSE_EXIT);
    failure.set_detail((exit.signal() != 0 ? "killed by " + signal_name(exit.signal())
                                           : fmt::format("exited with code {}", exit.code())) +
                       (exit.out_of_memory() && !exit.killed_by_worker()
                            ? ", probably out of memory (OOM): the kernel's OOM killer had just run"
                            : "") +
                       (exit.log_tail().empty() ? "" : "; its log ends:\n" + exit.log_tail()));
    root.exit_code = exit.killed_by_worker() ? 0 : exit.code();
    root.lost_port = exit.lost_port();
  }
  return root;
}

}  // namespace tlcoord
