// How a job is watched for stalls. A program's ranks are asked for their stacks when it stops advancing, and
// again before it is stopped for a stall or a timeout.

#include "common/base/units.h"
#include "coordinator/core/hang_diagnosis.h"
#include "coordinator/core/job.h"
#include "coordinator/core/root_cause.h"
#include "coordinator/core/stack_groups.h"
#include "coordinator/core/stalls.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/rank.proto.h"

namespace tlcoord {
namespace {

// A peer's error can arrive before the death that caused it. Killing the rest at once would hide which rank
// that was.
constexpr Milliseconds kWaitForRootCause{500};
constexpr Milliseconds kWaitForProgramsRootCause{3000};  // Python takes its time to exit

// Stacks are first taken after this long without a step, and then less and less often.
constexpr int64_t kIdleBeforeStacksMs = 10'000;
constexpr int64_t kLeastBetweenRoundsMs = 5000;
constexpr int64_t kMostBetweenRoundsMs = 20'000;
// Where no rank waits for another, a pause is reported once it passes both of these.
constexpr int64_t kLongPauseMs = 30'000;
constexpr double kLongPauseInSteps = 3;

constexpr int kMostStoredGroups = 4;

// Since any rank last made progress.
int64_t idle_ms(const v1::AttemptRecord& attempt) {
  int64_t least = INT64_MAX;
  for (const v1::RankReport& rank : attempt.ranks()) {
    if (!rank.has_exit()) least = std::min(least, rank.activity().idle_ms());
  }
  return least == INT64_MAX ? 0 : least;
}

bool has_any_stack(const Stacks& stacks) {
  return std::ranges::any_of(stacks, [](const auto& entry) { return !entry.second.threads().empty(); });
}

void set_culprit(const v1::Stall& stall, v1::Failure& failure) {
  failure.set_rank(stall.has_rank() ? stall.rank() : kUnknownRank);
  failure.set_node(stall.node());
}

}  // namespace

void Job::watch_for_stall(Time now, Milliseconds heartbeat_timeout, Effects& effects) {
  end_stack_round_if_done(now, effects);
  if (stop_after_stacks_) return;
  const v1::AttemptRecord& attempt = record_.attempt();
  const Milliseconds patience = task().runs_user_program ? kWaitForProgramsRootCause : kWaitForRootCause;
  const bool gives_up = attempt.failed_ms() != 0 && unix_ms(now) - attempt.failed_ms() >= patience.count();
  const bool is_running = attempt.goal() == v1::GOAL_RUN;
  if (is_running || (attempt.goal() == v1::GOAL_STOP && spec().fault_tolerance().is_grace_automatic())) {
    const auto stall =
        gives_up ? find_suspended_rank(record_, Milliseconds(0)) : find_stall(record_, heartbeat_timeout);
    if (stall && task().runs_user_program)
      return take_stacks_and_stop({PendingStop::kStall, *stall}, now, effects);
    if (stall) return stop_for_stall(*stall, now, effects);
  }
  if (gives_up) {
    if (is_running && began_with_timeout(attempt))
      return take_stacks_and_stop({PendingStop::kPeersTimedOut}, now, effects);
    return stop_after_failure("stopping, since a rank has lost touch with its peers", effects);
  }
  if (is_running && task().runs_user_program) look_at_idle_program(now, effects);
}

void Job::look_at_idle_program(Time now, Effects& effects) {
  const int64_t idle = idle_ms(record_.attempt());
  if (idle < kIdleBeforeStacksMs) return record_.mutable_attempt()->clear_standstill();
  const int64_t period = std::clamp(idle / 4, kLeastBetweenRoundsMs, kMostBetweenRoundsMs);
  if (stack_rounds_.is_open() || unix_ms(now) - stack_rounds_.latest_round() < period) return;
  const bool had_waiters = diagnose(record_.attempt(), stack_rounds_.latest()).has_waiters;
  begin_stack_round(!had_waiters, now, effects);
}

void Job::begin_stack_round(bool is_routine, Time now, Effects& effects) {
  stack_rounds_.begin(is_routine, now);
  tell_nodes(effects);
}

int64_t Job::ask_for_stacks(Time now, Effects& effects) {
  if (!holds_slots() || !task().runs_user_program) return 0;
  begin_stack_round(false, now, effects);
  return stack_rounds_.request().round();
}

void Job::take_stacks_and_stop(PendingStop stop, Time now, Effects& effects) {
  if (stop.kind != PendingStop::kTimeLimit) note_trouble(now);
  stop_after_stacks_ = std::move(stop);
  begin_stack_round(false, now, effects);
}

void Job::end_stack_round_if_done(Time now, Effects& effects) {
  if (!stack_rounds_.end_if_done(record_.attempt(), now)) return;
  effects.has_news_for_clients = true;
  const std::optional<PendingStop> stop = std::exchange(stop_after_stacks_, std::nullopt);
  if (record_.attempt().goal() != v1::GOAL_RUN) return;
  if (stop) return stop_with_stacks(*stop, now, effects);

  v1::AttemptRecord& attempt = *record_.mutable_attempt();
  const int64_t idle = idle_ms(attempt);
  const Diagnosis diagnosis = diagnose(attempt, stack_rounds_.latest());
  const bool is_long_pause =
      has_stepped(attempt) &&
      idle >= std::max<double>(kLongPauseMs, kLongPauseInSteps * 1000 * record_.progress().step_seconds());
  const bool is_stalled =
      diagnosis.has_waiters
          ? idle >= kIdleBeforeStacksMs && are_still_waiting(stack_rounds_.previous(), stack_rounds_.latest())
          : is_long_pause && has_any_stack(stack_rounds_.latest());
  if (!is_stalled) return attempt.clear_standstill();
  *attempt.mutable_standstill() = diagnosis.stall;
  attempt.mutable_standstill()->set_seconds(to_seconds(Milliseconds(idle)));
  record_stacks();
}

// Stores the stacks in the job's record, so that `tlcoord stacks` can show them after the ranks have exited.
void Job::record_stacks() {
  if (!has_any_stack(stack_rounds_.latest())) return;
  v1::StackReport report = stack_report();
  limit_groups(report, kMostStoredGroups);
  report.set_is_stored(true);
  *record_.mutable_last_stacks() = std::move(report);
}

void Job::stop_with_stacks(const PendingStop& stop, Time now, Effects& effects) {
  v1::AttemptRecord& attempt = *record_.mutable_attempt();
  const Stacks& stacks = stack_rounds_.latest();
  // Stacks from while the peers still waited say more than those after they have exited.
  if (stop.kind != PendingStop::kPeersTimedOut || !attempt.has_standstill()) record_stacks();
  if (stop.kind == PendingStop::kTimeLimit) return stop_for_time_limit(effects);

  const Diagnosis diagnosis = diagnose(attempt, stacks);
  v1::Failure failure = stop.failure;
  if (stop.kind == PendingStop::kPeersTimedOut) {
    attempt.set_have_peers_given_up(true);
    failure =
        report_timeout(attempt, attempt.standstill().has_rank() ? attempt.standstill() : diagnosis.stall);
  } else if (has_any_stack(stacks) && !is_suspension(attempt, failure)) {
    const bool keeps_culprit = !diagnosis.has_waiters && failure.rank() != kUnknownRank;
    if (!keeps_culprit) set_culprit(diagnosis.stall, failure);
    if (diagnosis.has_waiters || diagnosis.stall.has_rank())
      failure.set_detail(failure.detail().substr(0, failure.detail().find(kCulpritIsUnknown)));
    *failure.mutable_detail() += "; " + diagnosis.stall.detail();
  }
  stop_for_stall(failure, now, effects);
}

void Job::stop_for_time_limit(Effects& effects) {
  record_.set_out_of_time(true);
  set_goal(v1::GOAL_STOP, "saving and stopping, since its time_limit is up", effects);
}

v1::StackReport Job::stack_report() const {
  const v1::AttemptRecord& attempt = record_.attempt();
  if (!holds_slots()) {
    if (record_.has_last_stacks()) return record_.last_stacks();
    throw InputError("{} has no ranks running, and no stacks were taken before they ended", id());
  }
  Stacks stacks = stack_rounds_.latest();
  for (int rank = 0; rank < attempt.ranks_size() && !task().runs_user_program; ++rank)
    stacks[rank].set_problem("it runs the built-in engine");
  v1::StackReport report = group_stacks(attempt, stacks);
  report.set_job(id());
  report.set_time_ms(stack_rounds_.latest_round());
  if (attempt.has_standstill()) *report.mutable_stall() = attempt.standstill();
  return report;
}

}  // namespace tlcoord
