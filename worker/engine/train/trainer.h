#pragma once

#include "worker/engine/runtime/rank.h"
#include "worker/engine/train/resume.h"

namespace tlcoord {

// One rank's whole life in a training job: check the inputs, resume or initialise, step, save, export.
Outcome train(const Rank& rank, SnapshotFiles& snapshot_files, TrainingMemory& memory);

}  // namespace tlcoord
