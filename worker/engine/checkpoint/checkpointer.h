#pragma once

#include <optional>

#include "common/base/notify.h"
#include "common/weights/checkpoint_folder.h"
#include "worker/engine/checkpoint/generation.h"
#include "worker/engine/model/parameters.h"

namespace tlcoord {

// The arithmetic has gone wrong, and would again.
class DivergedError : public Error {
 public:
  using Error::Error;
};

// Saves and restores a job's state. All ranks make every call.
class Checkpointer {
 public:
  struct Setup {
    const v1::Job& job;
    const v1::Plan& plan;
    RunIdentity identity;
    ModelFiles model_files;
    const Generation& generation;
    Device& device;
    Groups& groups;
    Notify notify;
  };

  explicit Checkpointer(Setup setup);

  // Loads the newest whole checkpoint, whatever layout wrote it. Returns nothing if there is none at all.
  // Refuses checkpoints of another run, and a folder in which all are damaged.
  std::optional<Manifest> restore(Parameters& parameters);

  // False, after a notice, if the storage refused. Older checkpoints are then untouched.
  // `first` writes whatever must be on disk before this save counts.
  bool save(const Parameters& parameters, int64_t step, const std::function<void()>& first);

  // Removes old checkpoints if there is a new one. Call it once that one has given a finite step, or is the
  // last.
  void prune();

  // Writes the checkpoint last saved or restored to model/.
  void export_model() const;

 private:
  bool is_leader() const { return setup_.groups.world->rank() == 0; }
  std::optional<Manifest> try_restore(CheckpointName name, Parameters& parameters) const;
  void require_same_run(const CheckpointReader& reader) const;
  Manifest::Entry write_own_shard(const fs::path& draft, const Parameters& parameters, int64_t step) const;
  void commit(CheckpointName name, std::vector<Manifest::Entry> shards) const;
  // Runs `write`, and says whether the storage took it on every rank.
  bool all_wrote(int64_t step, const std::function<void()>& write) const;

  Setup setup_;
  fs::path folder_;
  std::set<CheckpointName> damaged_;
  CheckpointName current_;
  bool may_prune_ = false;
};

}  // namespace tlcoord
