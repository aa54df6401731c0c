#pragma once

#include "worker/engine/comm/groups.h"
#include "worker/engine/comm/supervisor.h"

namespace tlcoord {

// One rank's part in `task: collectives`: checks every collective on each of the layout's groups, and times
// them on the world.
void run_collectives_task(const v1::RankStart& start, Device& device, Groups& groups, Supervisor& supervisor);

}  // namespace tlcoord
