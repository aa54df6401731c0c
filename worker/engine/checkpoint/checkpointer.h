#pragma once

#include <atomic>

#include "common/weights/export.h"
#include "worker/engine/checkpoint/background_write.h"
#include "worker/engine/checkpoint/restore.h"
#include "worker/engine/checkpoint/shard_writer.h"

namespace tlcoord {

// Writes checkpoints while training goes on. One is under way at a time, and all ranks make every call.
class Checkpointer {
 public:
  Checkpointer(const Run& run, ModelFiles model_files, const Restored& restored);

  // Starts a checkpoint of `step`. It first waits until the previous one is committed and pruned, so that
  // drafts cannot pile up on a slow disk. `first` runs in the background, and stores whatever must be on disk
  // before this checkpoint counts. With `is_last` the state goes straight to disk, not through a staging
  // copy, since no training is waiting.
  void begin_save(int64_t step, bool is_last, std::function<void()> first);
  // On rank 0: whether a save could begin without waiting.
  bool is_idle() const { return !shard_.is_started() && !is_pending(folder_work_); }

  // The state must not change while it is being copied.
  bool is_copying() const { return shard_.is_copying(); }
  void await_copy() const { shard_.await_copy(); }

  bool is_writing() const { return shard_.is_running(); }
  // Waits for every rank's shard, if a save is under way, and has rank 0 commit them in the background. If
  // the storage refuses there is a notice, and older checkpoints are untouched.
  void finish_save();
  // Collective. Waits for rank 0's background work, and returns whether the newest checkpoint is of `step`.
  bool await_commit_of(int64_t step);
  const std::string& refusal() const { return refusal_; }    // on rank 0, once await_commit_of says no
  bool has_committed_any() const { return has_committed_; }  // on rank 0

  // Removes old checkpoints in the background, if there is a new checkpoint. Call it only once the new
  // checkpoint's weights have given a finite step, or it is the final one. A checkpoint from before
  // `first_bad_step` is always kept.
  void prune(int64_t first_bad_step);

  // Writes the checkpoint last saved or restored to model/, and a LoRA run's to adapter/. An earlier step
  // with a lower validation loss goes to best/.
  void export_model(const std::function<void()>& on_progress) const;

 private:
  struct Written {
    int64_t bytes = 0;
    uint64_t checksum = 0;
    int64_t error = 0;  // the errno with which the storage refused
  };

  Written write_own_shard(int64_t step, bool is_staged, const std::function<void()>& copied);
  void commit(Manifest manifest, const std::vector<Written>& shards);
  // Rank 0's work on the folder runs in order. A refusal to tidy up is only a warning.
  void in_background(std::function<void()> work);
  void await_folder_work();
  void export_best(const ExportSettings& settings) const;
  void warn_of(int64_t step, const FileError& error) const;

  const Run& run_;
  ModelFiles model_files_;
  std::optional<File> staging_;
  ShardWriter writer_;
  Manifest saving_;
  bool may_prune_;
  std::atomic<bool> has_committed_ = false;
  // Rank 0's background thread uses these, so call await_folder_work before touching them.
  std::set<CheckpointName> damaged_;
  CheckpointName newest_;
  std::string refusal_;
  bool newest_has_settings_;  // an older checkpoint does not record its settings

  std::future<void> pinning_;
  BackgroundWrite<Written> shard_;
  std::future<void> folder_work_;
};

}  // namespace tlcoord
