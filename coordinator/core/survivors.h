#pragma once

#include <string>
#include <vector>

#include "proto/state.proto.h"

namespace tlcoord {

// What the processes that outlive a failed attempt mean for the next one.

// Whether a restart would be slower if it kept off that node.
bool is_warm_on(const v1::JobRecord& record, const std::string& node);

// Whether the attempt's survivors on the nodes of `next` hold the whole training state of one step.
bool survivors_hold_state(const v1::AttemptRecord& attempt, const std::vector<v1::Allocation>& next);

}  // namespace tlcoord
