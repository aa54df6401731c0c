#pragma once

#include "worker/engine/checkpoint/restore.h"
#include "worker/engine/train/metrics_file.h"

namespace tlcoord {

// What a training rank keeps from one attempt to the next, if it survives.
struct TrainingMemory {
  LiveState state;
  RecentSteps recent_steps;
};

// Collective. Gives `run.state` the newest state that there is, or else the initial weights, and tells the
// user.
Restored resume_or_initialise(const Run& run, TrainingMemory& memory);

// The micro-batch size orders a step's sums. So where the job leaves it to the planner, a resumed run keeps
// the size that it had, for as long as the layout stays and the memory allows.
v1::Plan plan_for_resuming(const Run& run, const Manifest& manifest);

}  // namespace tlcoord
