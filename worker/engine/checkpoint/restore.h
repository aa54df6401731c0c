#pragma once

#include <optional>

#include "worker/engine/checkpoint/run.h"

namespace tlcoord {

struct Restored {
  std::optional<Manifest> manifest;  // nothing if there was no state at all
  std::string source;                // "the checkpoint of step 7"
  CheckpointName checkpoint;         // generation 0 unless the state came from one
  std::set<CheckpointName> damaged;
  // For a snapshot: how long the job has gone without a checkpoint.
  std::optional<Milliseconds> unsaved_for;
};

// Collective. Loads the newest whole state, whatever layout wrote it: the snapshot that the coordinator
// names, else a checkpoint. Refuses the state of another run, and a folder in which all checkpoints are
// damaged.
Restored restore(const Run& run);

}  // namespace tlcoord
