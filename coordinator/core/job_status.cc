#include "coordinator/core/job_status.h"

#include <csignal>

#include "common/base/process.h"
#include "common/base/text.h"
#include "common/spec/job_check.h"
#include "common/spec/job_sizes.h"
#include "coordinator/core/job.h"
#include "coordinator/core/root_cause.h"
#include "coordinator/core/stragglers.h"
#include "proto/attempt.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/upload.proto.h"

namespace tlcoord {

v1::JobStatus status_of(const v1::JobRecord& record) {
  v1::JobStatus status;
  status.set_id(job_id(record.sequence()));
  status.set_name(record.job().name());
  status.set_state(record.state());
  status.set_reason(record.reason());
  status.set_is_failing(record.state() == v1::JOB_STATE_FAILED ||
                        record.ending().state() == v1::JOB_STATE_FAILED);
  status.set_attempt(record.attempt().number());
  status.set_restarts(record.restarts());
  status.set_world_size(record.has_attempt() ? record.attempt().ranks_size() : world_size(record.job()));
  status.set_owner(record.owner());
  status.set_task(record.job().task());
  *status.mutable_progress() = record.progress();
  *status.mutable_progress()->mutable_counters() = total_counters(record);
  status.set_load_imbalance(load_imbalance(record.attempt()));
  for (const v1::Straggler& straggler : find_stragglers(record)) *status.add_stragglers() = straggler;
  for (const v1::RankReport& report : record.attempt().ranks()) {
    const v1::Allocation& allocation = allocation_of(record.attempt(), report.rank());
    v1::RankStatus& rank = *status.add_ranks();
    rank.set_rank(report.rank());
    rank.set_node(allocation.node());
    rank.set_pid(report.pid());
    rank.set_state(state_of(record.attempt(), report.rank()));
    rank.set_threads(allocation.threads_per_rank());
    rank.set_phase(report.progress().phase());
    rank.set_step(report.progress().step());
    if (!report.has_exit()) rank.set_resident_bytes(report.resident_bytes());
    if (!report.has_exit() && report.has_spare()) *rank.mutable_spare() = report.spare();
    *rank.mutable_position() = report.activity().position();
    if (!allocation.gpu_ids().empty())
      rank.set_gpu_id(allocation.gpu_ids(report.rank() - allocation.first_rank()));
  }
  if (const v1::AttemptRecord& attempt = record.attempt(); attempt.has_standstill() && !attempt.over())
    *status.mutable_stall() = attempt.standstill();
  *status.mutable_failures() = record.failures();
  *status.mutable_notices() = record.notices();
  if (record.has_plan()) *status.mutable_plan() = record.plan();
  status.set_steps(steps_of(record));
  status.set_global_batch_size(global_batch_size(record.job()));
  status.set_output(record.job().output());
  status.set_submitted_ms(record.submitted_ms());
  status.set_started_ms(record.started_ms());
  status.set_ended_ms(record.finished_ms());
  *status.mutable_command() = record.job().command().words();
  status.set_workdir(record.job().command().workdir());
  status.set_preemptions(record.preemptions());
  status.set_cancelled_by(record.cancelled_by());
  status.set_priority(record.job().priority());
  status.set_unix_user(record.job().unix_user());
  *status.mutable_after() = record.job().after();
  if (record.has_code()) *status.mutable_code() = record.code();
  status.set_has_code_changed(record.has_code_changed());
  status.set_upload(record.job().upload().digest());
  return status;
}

v1::JobStatus status_for(const User& user, const Job& job) {
  v1::JobStatus status = status_of(job.record());
  status.set_queue_position(job.queue_position());
  for (const v1::Holder& holder : job.holders()) *status.add_holders() = holder;
  if (has_right(user, Right::kRead, job.record())) return status;
  status.clear_command();
  status.clear_upload();
  for (v1::Failure& failure : *status.mutable_failures()) {
    failure.set_detail(without_log(failure));
    failure.clear_stacks();
  }
  return status;
}

int64_t steps_of(const v1::JobRecord& record) {
  return task_of(record.job()).trains ? training_steps(record.job()) : record.progress().steps();
}

v1::Counters total_counters(const v1::JobRecord& record) {
  v1::Counters total = record.earlier_counters();
  for (const v1::RankReport& rank : record.attempt().ranks()) {
    const v1::Counters& part = rank.progress().counters();
    total.set_communications(total.communications() + part.communications());
    total.set_bytes_communicated(total.bytes_communicated() + part.bytes_communicated());
    total.set_gradient_syncs(total.gradient_syncs() + part.gradient_syncs());
    total.set_communication_seconds(total.communication_seconds() + part.communication_seconds());
    total.set_compute_seconds(total.compute_seconds() + part.compute_seconds());
    total.set_exposed_seconds(total.exposed_seconds() + part.exposed_seconds());
    total.set_bubble_seconds(total.bubble_seconds() + part.bubble_seconds());
    total.set_steps(total.steps() + part.steps());
  }
  return total;
}

std::string describe_stop(const v1::JobRecord& record) {
  const v1::RankReport& leader = record.attempt().ranks(0);
  const Task& task = task_of(record.job());
  if (task.trains && state_of(record.attempt(), 0) == v1::RANK_STATE_SUCCEEDED)
    return "it had just finished, and its model is exported";
  for (const v1::Allocation& allocation : record.attempt().allocations()) {
    if (allocation.lost_reason().empty()) continue;
    return fmt::format(
        "node {} was lost, and ranks there may run on until it returns or its --orphan-timeout passes",
        allocation.node());
  }
  if (!task.stop_message.empty()) return task.stop_message;
  if (!task.trains) {
    for (const v1::RankReport& rank : record.attempt().ranks()) {
      if (rank.exit().killed_by_worker() && rank.exit().signal() == SIGKILL)
        return fmt::format("the grace period ran out, and rank {} was killed", rank.rank());
    }
    if (record.job().has_state()) return "";
    return "its ranks stopped on " +
           signal_name(record.attempt().stop_signal() != 0 ? record.attempt().stop_signal() : SIGTERM);
  }
  const bool was_killed = leader.exit().killed_by_worker() && record.attempt().goal() == v1::GOAL_STOP;
  if (leader.progress().phase() == v1::PHASE_START) return "stopped before this attempt's first step";
  return was_killed ? "the grace period ran out before its ranks had saved" : "";
}

std::string device_of(const v1::RankStatus& rank) {
  return rank.has_gpu_id() ? fmt::format("cuda:{}", rank.gpu_id()) : "cpu";
}

}  // namespace tlcoord
