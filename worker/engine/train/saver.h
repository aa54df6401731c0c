#pragma once

#include "worker/engine/checkpoint/checkpointer.h"
#include "worker/engine/checkpoint/snapshotter.h"
#include "worker/engine/runtime/pipeline_runner.h"
#include "worker/engine/train/loss_watch.h"
#include "worker/engine/train/progress_reporter.h"

namespace tlcoord {

// Decides when a training run takes snapshots and checkpoints, and what happens if the storage refuses one. A
// step's line in metrics.jsonl is always stored before any save of that step counts. All ranks make every
// call.
class Saver {
 public:
  // `metrics` is null except on rank 0.
  Saver(const Run& run, ModelFiles model_files, const Restored& restored, const LossWatch& loss_watch,
        MetricsFile* metrics, ProgressReporter& progress, Supervisor& supervisor);

  // Starts the timer of fault_tolerance.checkpoint_every. A restart does not reset it.
  void start_timer();

  // Within a step, before its update: holds the compute stream until no save is copying the state.
  void await_copies(int64_t step);
  // This rank's votes on saving after `step`.
  Votes votes_for(int64_t step);
  void note_newest_saves() const {
    progress_.note_saves(snapshotter_.newest_step(), checkpointer_.has_committed_any());
  }

  // After a step's validation, and before its saves. The step with the lowest loss so far gets a checkpoint.
  void note_validation(double loss);
  // In addition, if the step is the one that this attempt resumed from, whose checkpoint exists already.
  void note_late_validation(int64_t step, double loss);
  // Instead of that, if the attempt resumed from survivors. Their step may have no checkpoint yet.
  void save_if_best(int64_t step) {
    if (is_best_) save_periodically(step, {.no_snapshot = true});
  }
  // Until the best step's checkpoint is committed, no attempt may resume from a later step.
  bool is_writing_best_before(int64_t step) const {
    return uncommitted_best_ > 0 && uncommitted_best_ < step;
  }

  // After a step that is not the attempt's last. A failed periodic save is retried later.
  void save_periodically(int64_t step, Votes votes);
  // After the attempt's last step. If the storage refuses, it keeps the state in a snapshot and throws a
  // StorageError, so that the job can wait without its devices. A job without snapshots waits here instead.
  void save_final(int64_t step);
  // After a step that diverged: completes any save of an earlier step.
  void finish_earlier_saves(int64_t step);
  // After the job's last step.
  void export_model(int64_t step);

 private:
  void prune() { checkpointer_.prune(loss_watch_.first_bad_step()); }
  bool try_save(int64_t step);
  void begin_save(int64_t step, bool is_final);
  bool store_metrics_for_snapshot();

  const Run& run_;
  const LossWatch& loss_watch_;
  MetricsFile* metrics_;
  ProgressReporter& progress_;
  Supervisor& supervisor_;
  Milliseconds unsaved_at_start_;
  Time saved_at_;
  int64_t lowest_loss_ = INT64_MAX;  // on rank 0: of any checkpoint, in billionths
  bool is_best_ = false;             // the step just validated
  int64_t uncommitted_best_ = 0;     // the step of the best checkpoint, while that is being written
  // Last, since their threads use the rest.
  Checkpointer checkpointer_;
  Snapshotter snapshotter_;
};

}  // namespace tlcoord
