#pragma once

#include "worker/engine/comm/groups.h"
#include "worker/engine/comm/supervisor.h"

namespace tlcoord {

enum class Outcome { kFinished, kStopped };

// One rank's whole life in a training job: check the inputs, resume or initialise, step, save, export.
Outcome train(const v1::RankStart& start, Device& device, Groups& groups, Supervisor& supervisor);

}  // namespace tlcoord
