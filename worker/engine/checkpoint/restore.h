#pragma once

#include <optional>

#include "worker/engine/checkpoint/live_state.h"
#include "worker/engine/checkpoint/run.h"

namespace tlcoord {

struct Restored {
  std::optional<Manifest> manifest;  // nothing if there was no state at all
  std::string source;                // "the checkpoint of step 7"
  CheckpointName checkpoint;         // generation 0 unless the state came from one
  std::set<CheckpointName> damaged;
  // Unless the state came from a checkpoint: how long the job has gone without a checkpoint.
  std::optional<Milliseconds> unsaved_for;
  std::optional<int> survivor;  // if the state came from survivors, the rank of one
};

// Collective. Gives `run.state` the newest whole state: that of the survivors, else the snapshot that the
// coordinator names, else a checkpoint. Those two may be of any layout. Refuses the state of another run, and
// a folder in which all checkpoints are damaged.
Restored restore(const Run& run, LiveState& live);

}  // namespace tlcoord
