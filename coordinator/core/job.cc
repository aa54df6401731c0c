#include "coordinator/core/job.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/plan/planner.h"
#include "common/spec/job_check.h"
#include "coordinator/core/job_status.h"
#include "coordinator/core/root_cause.h"

namespace tlcoord {
namespace {

// A peer's error can arrive before the death that caused it. Killing the rest at once would hide which rank
// that was.
constexpr Milliseconds kWaitForRootCause{500};
constexpr Milliseconds kProgressStorePeriod{10'000};
constexpr int kMaxNotices = 100;

bool all_ranks_are(const v1::AttemptRecord& attempt, v1::RankState state) {
  for (int rank = attempt.ranks_size() - 1; rank >= 0; --rank) {
    if (state_of(attempt, rank) != state) return false;
  }
  return true;
}

std::string headline(const v1::Failure& failure) {
  const std::string detail = failure.detail().substr(0, failure.detail().find("; its log ends:"));
  if (failure.cause() == v1::CAUSE_NODE_LOST)
    return fmt::format("node {} was lost: {}", failure.node(), detail);
  return fmt::format("rank {} on {}: {}", failure.rank(), failure.node(), detail);
}

}  // namespace

std::string job_id(int64_t sequence) { return fmt::format("job-{}", sequence); }

Job::Job(v1::JobRecord record, Time now)
    : record_(std::move(record)), attempt_started_(now), progress_stored_(now) {}

void Job::accept_config(const std::string& config_json, Effects& effects) {
  record_.mutable_job()->mutable_model()->set_config_json(config_json);
  plan_job(spec());  // refuses what no cluster could run
  for (const std::string& notice : job_notices(spec())) add_notice(notice);
  effects.store_jobs.insert(id());
}

void Job::settle(const std::vector<Room>& idle, Effects& effects) {
  const v1::Plan plan = plan_for_cluster(spec(), idle);
  if (const std::string notice = explain_cpus(spec(), idle); !notice.empty()) add_notice(notice);
  record_.mutable_job()->mutable_resources()->set_device(plan.device());
  *record_.mutable_plan() = plan;
  effects.store_jobs.insert(id());
}

void Job::refuse(const JobError& error, Effects& effects) {
  record_.mutable_refusal()->set_key(error.key());
  record_.mutable_refusal()->set_message(printable(error.what()));
  enter(v1::JOB_STATE_FAILED, record_.refusal().message(), effects);
}

void Job::start(const std::vector<v1::Share>& shares, Time now, Effects& effects) {
  const int number = record_.has_attempt() ? record_.attempt().number() + 1 : 0;
  *record_.mutable_earlier_counters() = total_counters(record_);
  v1::AttemptRecord& attempt = *record_.mutable_attempt();
  attempt.Clear();
  attempt.set_number(number);
  attempt.mutable_shares()->Add(shares.begin(), shares.end());
  for (int rank = 0; rank < world_size(spec()); ++rank) attempt.add_ranks()->set_rank(rank);
  attempt_started_ = now;
  enter(number == 0 ? v1::JOB_STATE_STARTING : v1::JOB_STATE_RESTARTING,
        fmt::format("attempt {} is starting on {}", number, count_of(std::ssize(shares), "node")), effects);
  tell_nodes(effects);
}

void Job::cancel(Effects& effects) {
  if (is_over()) return;
  record_.set_cancel_requested(true);
  effects.store_jobs.insert(id());
  if (holds_slots()) {
    set_goal(v1::GOAL_STOP, "cancelled; saving and stopping", effects);
  } else {
    enter(v1::JOB_STATE_CANCELLED, "cancelled while it waited", effects);
  }
}

void Job::observe(const v1::NodeInfo& node, const v1::AttemptReport& report, Time now, Effects& effects) {
  const v1::Share* share = live_share_on(node);
  if (share == nullptr || report.id().number() != record_.attempt().number()) return;
  for (const std::string& notice : report.notices()) add_notice(notice);
  if (report.orphaned()) leave_node(node, "had lost the coordinator", effects);
  rendezvous_.update(node.name(), report.rendezvous(), effects.send_to);
  for (const v1::RankReport& rank : report.ranks()) {
    if (rank.rank() >= share->first_rank() && rank.rank() < share->first_rank() + share->rank_count())
      observe_rank(rank, now, effects);
  }
  if (record_.state() != v1::JOB_STATE_RUNNING && record_.attempt().goal() == v1::GOAL_RUN &&
      all_ranks_are(record_.attempt(), v1::RANK_STATE_RUNNING)) {
    enter(v1::JOB_STATE_RUNNING, "", effects);
  }
  conclude_if_ended(now, effects);
}

void Job::observe_rank(const v1::RankReport& report, Time now, Effects& effects) {
  v1::RankReport& known = *record_.mutable_attempt()->mutable_ranks(report.rank());
  if (known.has_exit()) return;
  known = report;
  if (report.rank() == 0 && report.progress().phase() != v1::PHASE_STARTING)
    *record_.mutable_progress() = report.progress();
  if (report.has_exit()) note_end(report.rank(), now, effects);
}

void Job::note_end(int rank, Time now, Effects& effects) {
  record_.mutable_attempt()->add_exit_order(rank);
  if (is_fault(record_.attempt(), rank)) {
    set_goal(v1::GOAL_KILL,
             fmt::format("stopping, since rank {} on {} has ended", rank,
                         share_of(record_.attempt(), rank).node()),
             effects);
  } else if (record_.attempt().ranks(rank).exit().farewell().kind() == v1::Farewell::PEER && !kill_at_) {
    kill_at_ = now + kWaitForRootCause;
  }
}

void Job::lose_node(const std::string& node, const std::string& reason, Time now, Effects& effects) {
  if (!holds_slots()) return;
  for (v1::Share& share : *record_.mutable_attempt()->mutable_shares()) {
    if (share.node() != node || !share.lost_reason().empty()) continue;
    share.set_lost_reason(reason);
    effects.store_jobs.insert(id());
    for (int rank = share.first_rank(); rank < share.first_rank() + share.rank_count(); ++rank) {
      if (!record_.attempt().ranks(rank).has_exit()) note_end(rank, now, effects);
    }
  }
  conclude_if_ended(now, effects);
}

void Job::leave_node(const v1::NodeInfo& node, std::string_view why, Effects& effects) {
  if (live_share_on(node) == nullptr || record_.attempt().goal() != v1::GOAL_RUN) return;
  record_.mutable_attempt()->set_drained(true);
  set_goal(v1::GOAL_STOP, fmt::format("saving and stopping, since the worker on {} {}", node.name(), why),
           effects);
}

void Job::tick(Time now, Effects& effects) {
  if (record_.state() == v1::JOB_STATE_RUNNING && now - progress_stored_ >= kProgressStorePeriod) {
    progress_stored_ = now;
    effects.store_jobs.insert(id());
  }
  if (kill_at_ && now >= *kill_at_)
    set_goal(v1::GOAL_KILL, "stopping, since a rank has lost touch with its peers", effects);
}

void Job::assign(const v1::NodeInfo& node, v1::Assignment& assignment) const {
  const v1::Share* share = live_share_on(node);
  if (share == nullptr) return;
  v1::AttemptAssignment& part = *assignment.add_attempts();
  part.mutable_id()->set_cluster(assignment.cluster());
  part.mutable_id()->set_job(id());
  part.mutable_id()->set_number(record_.attempt().number());
  part.set_goal(record_.attempt().goal());
  part.set_first_rank(share->first_rank());
  part.set_rank_count(share->rank_count());
  part.set_threads_per_rank(share->threads_per_rank());
  *part.mutable_gpu_ids() = share->gpu_ids();
  *part.mutable_job() = spec();
  *part.mutable_plan() = record_.plan();
  rendezvous_.answer(node.name(), part);
}

const v1::Share* Job::live_share_on(const v1::NodeInfo& node) const {
  if (!holds_slots()) return nullptr;
  for (const v1::Share& share : record_.attempt().shares()) {
    if (share.incarnation() == node.incarnation() && share.node() == node.name() &&
        share.lost_reason().empty())
      return &share;
  }
  return nullptr;
}

void Job::add_notice(const std::string& notice) {
  const auto& notices = record_.notices();
  if (notices.size() < kMaxNotices && std::count(notices.begin(), notices.end(), notice) == 0)
    record_.add_notices(notice);
}

void Job::set_goal(v1::Goal goal, const std::string& reason, Effects& effects) {
  if (goal <= record_.attempt().goal()) return;
  record_.mutable_attempt()->set_goal(goal);
  enter(record_.state(), reason, effects);
  tell_nodes(effects);
}

void Job::conclude_if_ended(Time now, Effects& effects) {
  v1::AttemptRecord& attempt = *record_.mutable_attempt();
  if (attempt.exit_order_size() < attempt.ranks_size()) return;
  attempt.set_over(true);
  rendezvous_ = {};
  kill_at_.reset();
  tell_nodes(effects);
  if (record_.cancel_requested()) {
    enter(v1::JOB_STATE_CANCELLED, describe_stop(record_), effects);
  } else if (all_ranks_are(attempt, v1::RANK_STATE_SUCCEEDED)) {
    enter(v1::JOB_STATE_SUCCEEDED, "", effects);
  } else {
    follow_failure(now, effects);
  }
}

void Job::follow_failure(Time now, Effects& effects) {
  const RootCause root = find_root_cause(record_.attempt());
  if (record_.attempt().drained() && root.worth_retrying) {
    enter(v1::JOB_STATE_RESTARTING, "a worker stopped it in good order", effects);
    return;
  }
  *record_.add_failures() = root.failure;
  const v1::FaultTolerance& tolerance = spec().fault_tolerance();
  if (now - attempt_started_ >= Milliseconds(tolerance.forgive_after_ms()))
    record_.set_unforgiven_failures(0);
  if (!root.worth_retrying) {
    enter(v1::JOB_STATE_FAILED, headline(root.failure), effects);
  } else if (record_.unforgiven_failures() >= tolerance.max_restarts()) {
    enter(v1::JOB_STATE_FAILED,
          fmt::format("{}; no restart is left (max_restarts is {})", headline(root.failure),
                      tolerance.max_restarts()),
          effects);
  } else {
    record_.set_unforgiven_failures(record_.unforgiven_failures() + 1);
    record_.set_restarts(record_.restarts() + 1);
    enter(v1::JOB_STATE_RESTARTING, headline(root.failure), effects);
  }
}

void Job::enter(v1::JobState state, const std::string& reason, Effects& effects) {
  TL_ASSERT(!is_over());
  record_.set_state(state);
  record_.set_reason(reason);
  effects.store_jobs.insert(id());
  effects.log.push_back(fmt::format("{} {}{}{}", id(), name_of(state), reason.empty() ? "" : ": ", reason));
}

void Job::tell_nodes(Effects& effects) const {
  for (const v1::Share& share : record_.attempt().shares()) effects.send_to.insert(share.node());
}

}  // namespace tlcoord
