#pragma once

#include "coordinator/core/placement.h"

namespace tlcoord {

struct HostMemoryPlan {
  v1::HostMemory memory;
  std::string why_no_staging;    // empty unless room is what it lacks
  std::string why_no_snapshots;  // likewise
};

// Finds room on the nodes for an attempt's checkpoints on their way to disk, then for its snapshots. A node's
// copies go to the attempt's next node, or for a job on one node to any other that has room.
HostMemoryPlan plan_host_memory(const v1::Job& job, const v1::Plan& plan,
                                const std::vector<v1::Share>& shares, const std::vector<Room>& rooms);

}  // namespace tlcoord
