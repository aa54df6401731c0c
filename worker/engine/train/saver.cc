#include "worker/engine/train/saver.h"

#include <thread>
#include "common/base/text.h"
#include "common/plan/settings.h"
#include "common/spec/job_model.h"

#include "common/base/log.h"
#include "common/output/best_checkpoint.h"
#include "proto/job/fault_tolerance.proto.h"
#include "worker/engine/runtime/storage_error.h"

namespace tlcoord {
namespace {

constexpr int64_t kMostUnwrittenLines = 8192;
constexpr Milliseconds kWaitBetweenSaves{1000};

}  // namespace

Saver::Saver(const Run& run, ModelFiles model_files, const Restored& restored, const LossWatch& loss_watch,
             MetricsFile* metrics, ProgressReporter& progress, Supervisor& supervisor)
    : run_(run),
      loss_watch_(loss_watch),
      metrics_(metrics),
      progress_(progress),
      supervisor_(supervisor),
      unsaved_at_start_(restored.unsaved_for.value_or(Milliseconds(0))),
      checkpointer_(run, std::move(model_files), restored),
      snapshotter_(run, std::bind_front(&Supervisor::announce, &supervisor)) {
  if (!run.is_leader()) return;
  if (const auto best = find_best_checkpoint(run.checkpoints(), run.record))
    lowest_loss_ = best->loss_billionths;
}

void Saver::note_validation(double loss) {
  run_.milestone.validation_loss_billionths = in_billionths(loss);
  is_best_ = run_.groups.all_agree(in_billionths(loss) < lowest_loss_);
  lowest_loss_ = std::min(lowest_loss_, in_billionths(loss));
}

void Saver::note_late_validation(int64_t step, double loss) {
  is_best_ = false;
  if (!run_.is_leader()) return;
  try {
    add_validation_loss(run_.checkpoints(), step, loss, run_.record);
  } catch (const InputError& error) {
    supervisor_.notify(
        fmt::format("warning: step {} cannot count as the best checkpoint: {}", step, error.what()));
  }
}

void Saver::start_timer() { saved_at_ = Clock::now() - unsaved_at_start_; }

Votes Saver::votes_for(int64_t step) {
  const v1::FaultTolerance& tolerance = run_.start.job().fault_tolerance();
  const bool is_due = tolerance.has_checkpoint_every_ms() && checkpointer_.is_idle() &&
                      Clock::now() - saved_at_ >= Milliseconds(tolerance.checkpoint_every_ms());
  return {.save = run_.is_leader() && is_due,
          .still_writing = checkpointer_.is_writing(),
          .no_snapshot = !snapshotter_.is_ready_for(step)};
}

void Saver::finish_earlier_saves(int64_t step) {
  checkpointer_.finish_save();
  checkpointer_.await_commit_of(step - 1);
}

void Saver::export_model(int64_t step) {
  prune();
  // An attempt that resumed from a snapshot of the last step has no checkpoint of it yet.
  if (!checkpointer_.await_commit_of(step)) save_final(step);
  // The progress timeout is learnt from checkpoints, and a merged model is far larger than a LoRA checkpoint.
  checkpointer_.export_model([&] { progress_.report(v1::PHASE_SAVE); });
  if (!has_frozen_weights(run_.plan)) return;
  const std::string output = one_line(run_.start.job().output());
  progress_.note_result(fmt::format(
      "The adapter is in {}/adapter{}.", output,
      exports_model(run_.start.job()) ? fmt::format(", and the merged model in {}/model", output) : ""));
  progress_.report(v1::PHASE_SAVE);
}

void Saver::await_copies(int64_t step) {
  if (!checkpointer_.is_copying() && !snapshotter_.holds_up(step)) return;
  run_.device.compute_stream().run_on_host([&] {
    progress_.report(v1::PHASE_SAVE);
    checkpointer_.await_copy();
    snapshotter_.await(step);
    progress_.report(v1::PHASE_STEP);
  });
}

void Saver::save_periodically(int64_t step, Votes votes) {
  // Metrics that the storage refuses must not pile up in memory without limit.
  if (step % kMostUnwrittenLines == 0 &&
      !run_.groups.all_agree(!run_.is_leader() || metrics_->unwritten().empty())) {
    save_final(step);
    return progress_.report(v1::PHASE_STEP);
  }
  const int64_t every = run_.start.job().fault_tolerance().checkpoint_every_steps();
  const bool is_best = std::exchange(is_best_, false);
  const bool is_due = votes.save || is_best || (every > 0 && step % every == 0);
  if (is_due) progress_.report(v1::PHASE_SAVE);
  if (is_due || !votes.still_writing) {
    checkpointer_.finish_save();
    if (uncommitted_best_ > 0) checkpointer_.await_commit_of(std::exchange(uncommitted_best_, 0));
  }
  prune();
  if (is_due) {
    begin_save(step, false);
    progress_.report(v1::PHASE_STEP);
  }
  // A job that resumed from a later snapshot would never save the best step again.
  if (is_best) uncommitted_best_ = step;
  if (uncommitted_best_ > 0) return;
  const Time since = Clock::now();
  if (!votes.no_snapshot && run_.groups.all_agree(store_metrics_for_snapshot()))
    snapshotter_.take(step, since);
}

void Saver::save_final(int64_t step) {
  if (snapshotter_.newest_step() > 0) log::info("{}", snapshotter_.describe_cost());
  while (!try_save(step)) {
    const bool is_held = run_.groups.all_agree(snapshotter_.take_at_once(step));
    if (is_held || !run_.groups.all_agree(!supervisor_.stop_requested())) {
      if (!run_.is_leader()) throw StorageError("");
      StorageError error("{}", checkpointer_.refusal());
      error.unwritten_metrics = metrics_->unwritten();
      throw StorageError(error);
    }
    if (run_.is_leader()) {
      supervisor_.notify(
          fmt::format("warning: the job has no snapshots, so it keeps its devices until it can save: {}",
                      checkpointer_.refusal()));
    }
    std::this_thread::sleep_for(kWaitBetweenSaves);
  }
}

bool Saver::try_save(int64_t step) {
  progress_.report(v1::PHASE_SAVE);
  checkpointer_.finish_save();
  prune();
  begin_save(step, true);
  checkpointer_.finish_save();
  prune();
  return checkpointer_.await_commit_of(step);
}

void Saver::begin_save(int64_t step, bool is_final) {
  saved_at_ = Clock::now();
  std::exception_ptr refusal;
  try {
    if (run_.is_leader()) metrics_->flush();
  } catch (const FileError&) {
    refusal = std::current_exception();
  }
  checkpointer_.begin_save(step, is_final, [this, refusal] {
    if (refusal) std::rethrow_exception(refusal);
    if (run_.is_leader()) metrics_->sync();
  });
}

// The line must be synced to disk only if the snapshot could outlive this machine.
bool Saver::store_metrics_for_snapshot() {
  bool is_stored = true;
  try {
    if (run_.is_leader()) metrics_->flush();
    if (run_.is_leader() && (run_.start.node_count() > 1 || run_.start.snapshots().has_copy_to())) {
      progress_.report(v1::PHASE_SAVE);  // a busy disk is no hung step
      metrics_->sync();
    }
  } catch (const FileError&) {
    is_stored = false;
  }
  if (progress_.phase() == v1::PHASE_SAVE) progress_.report(v1::PHASE_STEP);
  return is_stored;
}

}  // namespace tlcoord
