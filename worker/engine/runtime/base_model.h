#pragma once

#include "proto/rank.proto.h"
#include "worker/engine/runtime/groups.h"
#include "worker/engine/runtime/supervisor.h"

namespace tlcoord {

// Collective. For a job with a model.name, returns `start` with the model's path in this node's Hub cache.
// Each node's first rank downloads what is missing there, unless the job's own output replaces it.
v1::RankStart with_hub_model(v1::RankStart start, Groups& groups, Supervisor& supervisor);

}  // namespace tlcoord
