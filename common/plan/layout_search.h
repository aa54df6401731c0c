#pragma once

#include "common/plan/planner.h"

namespace tlcoord {

// The quickest plan that fits, among all layouts of the job's world size whose replica also works at
// `other_size`. It offloads only if nothing else fits. A training plan lists its nearest rivals.
v1::Plan search_layouts(const v1::Job& job, int other_size, const MemoryCheck& check_memory);

}  // namespace tlcoord
