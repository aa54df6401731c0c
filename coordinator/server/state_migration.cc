#include "coordinator/server/state_migration.h"

#include "common/base/text.h"
#include "common/model/model_config.h"
#include "coordinator/core/job.h"
#include "proto/job/communication.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/monitoring.proto.h"

namespace tlcoord {
namespace {

void migrate_spec(v1::Job& job) {
  if (job.monitoring().interval_ms() == 0)
    job.mutable_monitoring()->set_interval_ms(kDefaultSamplingInterval.count());
}

// Throws an InputError if this release refuses the model's config.
void migrate_plan(const v1::Job& job, v1::Plan& plan) {
  plan.DiscardUnknownFields();  // version 1's description of the architecture
  if (plan.strategy() == v1::MEMORY_STRATEGY_AUTO) plan.set_strategy(v1::MEMORY_STRATEGY_BASIC);
  const Task& task = task_of(job);
  if (!task.runs_user_program && !plan.has_communication())
    *plan.mutable_communication() = job.communication();
  if (task.has_model && !job.model().config_json().empty())
    *plan.mutable_architecture() = parse_model_config(job.model()).architecture;
}

// Workers kill the ranks of an attempt that is over.
void fail_job(v1::JobRecord& record, const std::string& reason) {
  record.set_state(v1::JOB_STATE_FAILED);
  record.set_reason(reason);
  record.clear_errand();
  record.clear_ending();
  if (record.has_attempt()) record.mutable_attempt()->set_over(true);
}

}  // namespace

void migrate_job_from_version_1(v1::JobRecord& record, Time now) {
  migrate_spec(*record.mutable_job());
  if (record.has_submitted()) migrate_spec(*record.mutable_submitted());
  try {
    if (record.has_plan()) migrate_plan(record.job(), *record.mutable_plan());
  } catch (const InputError& error) {
    // One job must not keep the coordinator from starting.
    if (!is_final(record.state()))
      fail_job(record, "the upgraded coordinator cannot run its model: " + one_line(error.what()));
  }

  if (record.has_attempt() && !record.attempt().over() && record.attempt().started_ms() == 0)
    record.mutable_attempt()->set_started_ms(unix_ms(now));
  if (is_final(record.state())) {
    if (record.finished_ms() == 0) record.set_finished_ms(unix_ms(now));
    forget_secrets(record);  // early releases kept the environment of a job that had ended
  }
}

void migrate_job_from_version_2(v1::JobRecord& record) {
  if (record.attempt().number() == 0) record.set_started_ms(record.attempt().started_ms());
}

void migrate_node_from_version_2(v1::NodeRecord& record) {
  if (record.set_aside_by().empty()) return;
  record.add_findings()->set_text(
      fmt::format("several failures in a row of {} began there", record.set_aside_by()));
  record.clear_set_aside_by();
  record.clear_drained();
  record.clear_reason();
}

}  // namespace tlcoord
