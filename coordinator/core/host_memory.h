#pragma once

#include <map>

#include "coordinator/core/placement.h"
#include "proto/plan.proto.h"

namespace tlcoord {

struct HostMemoryPlan {
  v1::HostMemory memory;
  std::string why_no_staging;    // empty unless there is too little memory
  std::string why_no_snapshots;  // likewise
  std::string short_node;        // the node with too little memory for snapshots
};

struct Placement {
  std::vector<v1::Allocation> allocations;  // none if the job does not fit
  v1::Plan plan;                            // for that many ranks
  HostMemoryPlan host;
  int unplanned_size = 0;  // if set, the job may fit at this size, which must be planned first
};

// An elastic job's plans for other world sizes than that of its own plan.
using PlansBySize = std::map<int, v1::Plan>;

// Places an attempt on the `usable` nodes, and reserves host memory first for staging its checkpoints and
// then for its snapshots. A job that sets snapshot_every avoids nodes with too little memory for snapshots.
// Each node's snapshot is copied to the attempt's next node. For a job on one node, it is copied to another
// node of `capacities` that has enough memory. `before` is a failed attempt under `plan`, whose nodes keep
// their parts of the model where they can.
Placement place_attempt(const v1::Job& job, const v1::Plan& plan, const PlansBySize& plans,
                        const std::vector<Capacity>& usable, const std::vector<Capacity>& capacities,
                        const std::vector<v1::Allocation>& before = {});

}  // namespace tlcoord
