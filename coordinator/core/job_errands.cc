// A job's prepare step and save step. The save step writes the newest snapshot as a checkpoint before the job
// ends or waits, so that no trained step is lost.

#include "common/base/text.h"
#include "common/base/units.h"
#include "coordinator/core/job.h"
#include "coordinator/core/job_status.h"
#include "proto/attempt.proto.h"
#include "proto/errand.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

constexpr int kMostCrashedErrands = 3;
constexpr int kMostLoggedFailures = 20;
constexpr int kClaimDigits = 8;
constexpr int64_t kUsualPatienceMs = 600'000;
constexpr int64_t kPatienceForLogMs = 10'000;
constexpr int64_t kFirstRetryMs = 250;
constexpr int kMostDoublings = 5;

int64_t snapshot_step_of(const v1::ErrandRecord& errand) {
  const auto& shards = errand.save().snapshots().resume_from();
  return shards.empty() ? 0 : shards[0].shard().step();
}

// How long the errand may go without a sign of progress.
int64_t patience_ms(const v1::JobRecord& record) {
  const v1::ErrandRecord& errand = record.errand();
  if (errand.is_last() && snapshot_step_of(errand) == 0) return kPatienceForLogMs;
  const auto& stated = record.job().fault_tolerance().progress_timeout_ms();
  const auto found = stated.find(errand.has_prepare() ? v1::PHASE_START : v1::PHASE_SAVE);
  if (found == stated.end()) return kUsualPatienceMs;
  return found->second != 0 ? found->second : INT64_MAX;
}

std::string joined(std::vector<std::string> parts) {
  std::erase(parts, "");
  return join(parts, "; ");
}

}  // namespace

void Job::begin_prepare(const v1::NodeInfo& node, const std::string& key, Effects& effects) {
  record_.set_errands(record_.errands() + 1);
  v1::ErrandRecord& errand = *record_.mutable_errand();
  errand.set_node(node.name());
  errand.set_incarnation(node.incarnation());
  errand.mutable_prepare()->set_claim(fmt::format("{}/{}", id(), key.substr(0, kClaimDigits)));
  wait("preparing on " + node.name());
  effects.store_jobs.insert(id());
  effects.send_to.insert(node.name());
}

void Job::begin_save(const v1::NodeInfo& node, const v1::SnapshotOrders& snapshot, Effects& effects) {
  record_.set_errands(record_.errands() + 1);
  v1::ErrandRecord& errand = *record_.mutable_errand();
  errand.set_node(node.name());
  errand.set_incarnation(node.incarnation());
  errand.set_is_last(record_.has_ending());
  choose_folder_for_save(node.name(), effects);
  v1::SaveOrders& orders = *errand.mutable_save();
  *orders.mutable_preparation() = record_.preparation();
  *orders.mutable_snapshots() = snapshot;
  orders.mutable_snapshots()->set_key(record_.snapshot_key());
  orders.set_unwritten_metrics(record_.unwritten_metrics());
  orders.set_first_bad_step(record_.first_bad_step());
  orders.set_rehearses(!record_.has_ending() && !record_.storage_problem().empty());
  for (std::string& line : log_lines()) orders.add_log_lines(std::move(line));
  effects.store_jobs.insert(id());
  effects.send_to.insert(node.name());
}

std::vector<std::string> Job::log_lines() const {
  std::vector<std::string> lines(record_.notices().begin(), record_.notices().end());
  for (int at = std::max(0, record_.failures_size() - kMostLoggedFailures); at < record_.failures_size();
       ++at) {
    const v1::Failure& failure = record_.failures(at);
    lines.push_back(fmt::format("attempt {} failed after step {}: {}", failure.attempt(), failure.step(),
                                headline(failure)));
  }
  if (!record_.storage_problem().empty()) lines.push_back("waited for storage: " + record_.storage_problem());
  if (const v1::Ending& ending = record_.ending(); record_.has_ending())
    lines.push_back(name_of(ending.state()) + (ending.reason().empty() ? "" : ": " + ending.reason()));
  return lines;
}

bool Job::observe_errand(const v1::NodeInfo& node, const v1::ErrandReport& report, Time now,
                         Effects& effects) {
  const v1::ErrandRecord& current = record_.errand();
  if (current.node() != node.name() || current.incarnation() != node.incarnation() ||
      report.id().number() != record_.errands())
    return false;
  const bool has_config = needs_config() && !report.config_json().empty();
  if (has_config) record_.mutable_job()->mutable_model()->set_config_json(report.config_json());

  v1::ErrandResult result = report.result();
  if (!report.has_result()) {
    if (current.has_prepare() && !report.activity().empty())
      wait(fmt::format("preparing on {}: {}", node.name(), report.activity()));
    if (report.idle_ms() <= patience_ms(record_)) return has_config;
    result.set_outcome(current.has_prepare() ? v1::ErrandResult::BAD_INPUT : v1::ErrandResult::STORAGE);
    result.set_error(fmt::format("the storage gave {} no answer for {} while it was {}", node.name(),
                                 format_duration(to_seconds(Milliseconds(report.idle_ms()))),
                                 report.activity().empty() ? "starting" : report.activity()));
  }
  const v1::ErrandRecord errand = current;
  drop_errand(effects);
  const bool has_crashed = result.outcome() == v1::ErrandResult::CRASHED;
  record_.set_failed_errands(has_crashed ? record_.failed_errands() + 1 : 0);
  if (has_crashed && record_.failed_errands() < kMostCrashedErrands) {
    record_.set_not_before_ms(unix_ms(now) + (kFirstRetryMs << record_.failed_errands()));
  } else if (errand.has_prepare()) {
    finish_prepare(result, effects);
  } else {
    finish_save(errand, result, now, effects);
  }
  return true;
}

void Job::finish_prepare(const v1::ErrandResult& result, Effects& effects) {
  if (result.outcome() == v1::ErrandResult::DONE) return take_preparation(result.preparation(), effects);
  if (result.outcome() == v1::ErrandResult::BAD_JOB)
    return refuse(JobError(result.error_key(), "{}", result.error()), effects);
  end(v1::JOB_STATE_FAILED, result.error(), effects);
}

void Job::finish_save(const v1::ErrandRecord& errand, const v1::ErrandResult& result, Time now,
                      Effects& effects) {
  const int64_t held_step = snapshot_step_of(errand);
  const bool is_at_stake = held_step > result.checkpoint_step();
  const bool is_refused = result.outcome() == v1::ErrandResult::STORAGE;
  if (errand.is_last() && !(is_refused && is_at_stake && !record_.cancel_requested())) {
    const int64_t reached = std::max(held_step, record_.progress().step());
    const int64_t first_lost = result.checkpoint_step() + 1;
    std::string loss;
    if (!result.has_checkpoint_step()) {
      loss = record_.ending().reason().find(result.error()) == std::string::npos ? result.error() : "";
      if (is_at_stake) loss = joined({loss, fmt::format("the snapshot of step {} was not saved", held_step)});
    } else if (!result.error().empty() && first_lost <= reached) {
      loss = fmt::format("stopped without saving steps {} to {}, which are lost: {}", first_lost, reached,
                         result.error());
    }
    return enter_ending(result.has_checkpoint_step() ? std::optional(result.checkpoint_step()) : std::nullopt,
                        loss, effects);
  }
  if (is_refused) {
    if (!record_.cancel_requested())
      record_.set_not_before_ms(unix_ms(now) + (kFirstRetryMs << std::min(refused_saves_++, kMostDoublings)));
    return wait_for_storage(result.error(), effects);
  }
  refused_saves_ = 0;
  record_.clear_storage_problem();
  if (result.outcome() == v1::ErrandResult::CRASHED) {
    record_.set_not_before_ms(unix_ms(now) + (kFirstRetryMs << kMostCrashedErrands));
    return;
  }
  // Also after an error that would recur: the next attempt then finds out whether the job can continue.
  if (!record_.has_ending()) record_.set_is_snapshot_saved(true);
  if (result.outcome() == v1::ErrandResult::DONE) record_.clear_unwritten_metrics();
}

void Job::wait_for_storage(const std::string& problem, Effects& effects) {
  if (std::exchange(*record_.mutable_storage_problem(), problem) == problem) return;
  enter(v1::JOB_STATE_RESTARTING,
        fmt::format("waiting for storage, with its devices freed, until it can write or is cancelled: {}",
                    problem),
        effects);
}

void Job::drop_errand(Effects& effects) {
  if (!record_.has_errand()) return;
  effects.send_to.insert(record_.errand().node());
  effects.store_jobs.insert(id());
  record_.clear_errand();
}

void Job::keep_exit_reasons() {
  for (v1::RankReport& rank : *record_.mutable_attempt()->mutable_ranks()) {
    if (!rank.exit().has_exit_reason()) continue;
    v1::ExitReason& exit_reason = *rank.mutable_exit()->mutable_exit_reason();
    *record_.mutable_unwritten_metrics() += std::exchange(*exit_reason.mutable_unwritten_metrics(), "");
    if (exit_reason.first_bad_step() != 0) record_.set_first_bad_step(exit_reason.first_bad_step());
  }
  if (task().runs_user_program) return;  // its exit says nothing of what it has saved
  const v1::RankExit& leader = record_.attempt().ranks(0).exit();
  const bool has_finished = record_.attempt().ranks(0).has_exit() && !leader.has_exit_reason() &&
                            leader.code() == 0 && leader.signal() == 0 && !leader.killed_by_worker();
  record_.set_is_snapshot_saved(has_finished || leader.exit_reason().kind() == v1::ExitReason::STOPPED);
}

void Job::end(v1::JobState state, const std::string& reason, Effects& effects) {
  record_.mutable_ending()->set_state(state);
  record_.mutable_ending()->set_reason(reason);
  record_.clear_not_before_ms();
  effects.store_jobs.insert(id());
  const bool has_save_step = task().runs_user_program ? spec().has_state() && state != v1::JOB_STATE_SUCCEEDED
                                                      : task().trains && record_.has_preparation();
  if (!has_save_step) return enter_ending(std::nullopt, "", effects);
  if (!record_.has_attempt()) return enter_ending(record_.preparation().trained_steps(), "", effects);
  if (state != v1::JOB_STATE_SUCCEEDED) wait(joined({"saving before it ends", reason}));
}

void Job::end_without_save_step(Effects& effects) {
  if (record_.is_snapshot_saved() &&
      record_.attempt().ranks(0).exit().exit_reason().kind() == v1::ExitReason::STOPPED)
    return enter_ending(record_.progress().step(), "", effects);
  enter_ending(std::nullopt,
               fmt::format("it had reached step {}, and no worker that it may use is there to look at its "
                           "output; a resume starts from the newest checkpoint there",
                           record_.progress().step()),
               effects);
}

void Job::enter_ending(std::optional<int64_t> checkpoint_step, const std::string& loss, Effects& effects) {
  const v1::Ending ending = record_.ending();
  std::string resume;
  if (checkpoint_step == 0) {
    resume = "no step is saved, so a resume starts from the beginning";
  } else if (checkpoint_step) {
    resume = ending.state() == v1::JOB_STATE_CANCELLED
                 ? fmt::format("saved at step {}; the same job resumes from there", *checkpoint_step)
                 : fmt::format("a resume starts from step {}", *checkpoint_step);
  }
  record_.clear_ending();
  record_.clear_unwritten_metrics();
  enter(ending.state(),
        ending.state() == v1::JOB_STATE_SUCCEEDED ? "" : joined({ending.reason(), loss, resume}), effects);
}

}  // namespace tlcoord
