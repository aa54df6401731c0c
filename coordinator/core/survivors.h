#pragma once

#include <string>
#include <vector>

#include "coordinator/core/placement.h"
#include "proto/state.proto.h"

namespace tlcoord {

// What the processes that outlive a failed attempt mean for the next one.

// Whether the engine's restart would be slower if it kept off that node.
bool is_warm_on(const v1::AttemptRecord& attempt, const std::string& node);

// For an elastic job that changes its size. Gives each of `next` the node and GPUs of one of `before` that
// ran the same part of the model, or else no node. Only the nodes in `usable` are chosen.
std::vector<v1::Allocation> match_model_shards(const v1::Plan& plan_before,
                                               const std::vector<v1::Allocation>& before,
                                               const v1::Plan& next_plan, std::vector<v1::Allocation> next,
                                               const std::vector<Capacity>& usable);

// Whether the attempt's survivors on the nodes of `next` hold the whole training state of one step.
bool survivors_hold_state(const v1::AttemptRecord& attempt, const std::vector<v1::Allocation>& next);

}  // namespace tlcoord
