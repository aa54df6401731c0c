// A job's record of failures, and whether and when it starts again after one.

#include <algorithm>

#include "common/base/text.h"
#include "coordinator/core/job.h"
#include "coordinator/core/job_status.h"
#include "coordinator/core/node_table.h"
#include "coordinator/core/root_cause.h"
#include "coordinator/core/stack_groups.h"
#include "coordinator/core/stalls.h"
#include "coordinator/core/survivors.h"
#include "proto/job/fault_tolerance.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kFirstBackoffMs = 250;
constexpr int64_t kLongestBackoffMs = 60'000;
constexpr int64_t kRunThatCountsAsProgressMs = 60'000;
constexpr int kMostLostPorts = 5;
constexpr size_t kMostNodesAvoided = 8;
constexpr size_t kMaxStackBytes = 4096;

// Within forgive_after of the latest failure.
int64_t recent_failures_on(const v1::JobRecord& record, const std::string& node) {
  const int64_t since_ms =
      record.failures().rbegin()->time_ms() - record.job().fault_tolerance().forgive_after_ms();
  return std::ranges::count_if(record.failures(), [&](const v1::Failure& failure) {
    return failure.node() == node && failure.time_ms() >= since_ms;
  });
}

}  // namespace

std::string without_log(const v1::Failure& failure) {
  return failure.detail().substr(0, failure.detail().find("; its log ends:"));
}

std::string headline(const v1::Failure& failure) {
  std::string detail = without_log(failure);
  if (failure.rank() == kUnknownRank) return detail;
  if (failure.cause() == v1::CAUSE_NODE_LOST)
    return fmt::format("node {} was lost: {}", failure.node(), detail);
  return fmt::format("rank {} on {}: {}", failure.rank(), failure.node(), detail);
}

void Job::stop_for_stall(const v1::Failure& stall, Time now, Effects& effects) {
  note_trouble(now);
  *record_.mutable_attempt()->mutable_stall() = stall;
  stop_after_failure("stopping, since it has stalled: " + headline(stall), effects);
}

void Job::note_trouble(Time now) {
  if (record_.attempt().failed_ms() == 0) record_.mutable_attempt()->set_failed_ms(unix_ms(now));
}

void Job::add_failure(const v1::Failure& root, Time now, Effects& effects) {
  note_trouble(now);
  v1::Failure& failure = *record_.add_failures() = root;
  failure.set_time_ms(record_.attempt().failed_ms());
  failure.set_step(record_.progress().step());
  if (failure.cause() == v1::CAUSE_STALLED && record_.has_last_stacks() &&
      record_.last_stacks().attempt() == failure.attempt())
    failure.set_stacks(printable(groups_to_text(record_.last_stacks()).substr(0, kMaxStackBytes)));
  effects.failures.push_back(failure.cause());
}

// Whether an outage has just ended: at the first finished step, or for a job that shows none, when its ranks
// run.
bool Job::has_recovered() const {
  if (record_.failures().empty() || record_.failures().rbegin()->has_recovery_seconds()) return false;
  const v1::AttemptRecord& attempt = record_.attempt();
  if (record_.state() != v1::JOB_STATE_RUNNING) return false;
  if (task().trains)
    return std::ranges::any_of(
        attempt.ranks(), [](const v1::RankReport& rank) { return rank.progress().counters().steps() > 0; });
  return !task().runs_user_program || !record_.shows_steps() || has_stepped(attempt);
}

// Failures in a row with no recovery between them are one outage, which lasts from the first.
void Job::note_recovery(Time now, Effects& effects) {
  std::optional<double> outage;
  auto& failures = *record_.mutable_failures();
  for (auto at = failures.rbegin();
       at != failures.rend() && at->time_ms() != 0 && !at->has_recovery_seconds(); ++at) {
    outage = to_seconds(Milliseconds(std::max<int64_t>(0, unix_ms(now) - at->time_ms())));
    at->set_recovery_seconds(*outage);
  }
  if (!outage) return;
  effects.recovery_seconds.push_back(*outage);
  effects.store_jobs.insert(id());
}

const v1::Failure* Job::take_new_failure(Effects& effects) {
  const int count = record_.failures_size();
  if (record_.reviewed_failures() == count) return nullptr;
  record_.set_reviewed_failures(count);
  effects.store_jobs.insert(id());
  const v1::Failure& failure = record_.failures(count - 1);
  return failure.attempt() == record_.attempt().number() ? &failure : nullptr;
}

std::vector<std::string> Job::nodes_to_avoid() const {
  std::vector<std::string> nodes;
  int attempt = record_.attempt().number();
  for (auto at = record_.failures().rbegin(); at != record_.failures().rend() && at->attempt() == attempt;
       ++at) {
    if (nodes.size() < kMostNodesAvoided) nodes.push_back(at->node());
    --attempt;
  }
  // One failure is too little evidence to give up a warm restart.
  if (task().runs_user_program) {
    const auto has_spare = [](const v1::RankReport& rank) { return rank.spare().is_ready(); };
    if (nodes.size() == 1 && std::ranges::any_of(record_.attempt().ranks(), has_spare)) nodes.clear();
  } else {
    std::erase_if(nodes, [&](const std::string& node) {
      return is_warm_on(record_.attempt(), node) && recent_failures_on(record_, node) < 2;
    });
  }
  return nodes;
}

std::vector<v1::Allocation> Job::places_to_keep() const {
  const v1::AttemptRecord& attempt = record_.attempt();
  if (task().runs_user_program || !restarts_warm(spec()) || !attempt.has_failed()) return {};
  return {attempt.allocations().begin(), attempt.allocations().end()};
}

void Job::note_fault(const v1::NodeRecord& node, bool has_failed_there, Effects& effects) {
  const v1::Allocation* allocation = live_allocation_on(node.info());
  const auto is_faulty = [&](int gpu_id) { return is_set_aside(node, gpu_id); };
  const bool is_affected =
      allocation != nullptr && (is_set_aside(node) || std::ranges::any_of(allocation->gpu_ids(), is_faulty));
  if (!is_affected && !has_failed_there) return;
  add_notice(fmt::format("warning: on {}, {}", node.info().name(), why_out_of_service(node)));
  effects.store_jobs.insert(id());
  if (is_affected && is_restartable(spec()))
    move(fmt::format("{} has failed a health check", node.info().name()), effects);
}

void Job::follow_failure(Time now, Effects& effects) {
  const RootCause root = find_root_cause(record_.attempt());
  if (!root.storage_problem.empty()) {
    back_off(now);
    return wait_for_storage(root.storage_problem, effects);
  }
  const bool may_start_again = is_restartable(spec()) || never_started(record_.attempt());
  if (record_.attempt().drained() && !may_start_again) {
    const std::string why = record_.reason().substr(record_.reason().find("since"));
    return end(
        v1::JOB_STATE_FAILED,
        fmt::format("it was stopped, {}, and its program may start only once (max_restarts is 0)", why),
        effects);
  }
  if (record_.attempt().drained() && root.worth_retrying) {
    const bool has_crashed = is_fault(record_.attempt(), record_.attempt().exit_order(0));
    if (has_crashed) add_failure(root.failure, now, effects);  // but it does not use up a restart
    const std::string& other = record_.attempt().preempted_for();
    const std::string how = other.empty() ? "it was stopped in good order" : "it has made room for " + other;
    enter(v1::JOB_STATE_RESTARTING, has_crashed ? headline(root.failure) : how, effects);
    return;
  }
  back_off(now);
  if (root.lost_port && may_start_again && record_.fruitless_failures() <= kMostLostPorts) {
    enter(v1::JOB_STATE_RESTARTING, "another program took its MASTER_PORT", effects);
    return;
  }
  add_failure(root.failure, now, effects);
  const v1::FaultTolerance& tolerance = spec().fault_tolerance();
  if (unix_ms(now) - record_.attempt().started_ms() >= tolerance.forgive_after_ms())
    record_.set_unforgiven_failures(0);
  const auto& fatal = tolerance.fatal_exit_codes();
  if (task().runs_user_program && std::count(fatal.begin(), fatal.end(), root.exit_code) > 0) {
    end(v1::JOB_STATE_FAILED, headline(root.failure) + ", which is among fatal_exit_codes", effects);
  } else if (!root.worth_retrying) {
    end(v1::JOB_STATE_FAILED, headline(root.failure), effects);
  } else if (record_.unforgiven_failures() >= tolerance.max_restarts()) {
    end(v1::JOB_STATE_FAILED,
        fmt::format("{}; no restart is left (max_restarts is {})", headline(root.failure),
                    tolerance.max_restarts()),
        effects);
  } else {
    record_.set_unforgiven_failures(record_.unforgiven_failures() + 1);
    record_.set_restarts(record_.restarts() + 1);
    ++effects.restarts;
    enter(v1::JOB_STATE_RESTARTING, headline(root.failure), effects);
  }
}

void Job::back_off(Time now) {
  const v1::AttemptRecord& attempt = record_.attempt();
  // A program may count its steps from 1 in every attempt.
  const bool has_trained = record_.progress().is_inferred() && has_stepped(attempt);
  const bool made_progress = has_trained || record_.progress().step() > attempt.step_at_start() ||
                             unix_ms(now) - attempt.started_ms() >= kRunThatCountsAsProgressMs;
  record_.set_fruitless_failures(made_progress ? 0 : record_.fruitless_failures() + 1);
  if (record_.fruitless_failures() < 2) return;
  const int doublings = std::min(record_.fruitless_failures() - 2, 16);
  record_.set_not_before_ms(unix_ms(now) + std::min(kLongestBackoffMs, kFirstBackoffMs << doublings));
}

}  // namespace tlcoord
