#pragma once

#include <string>
#include <vector>

#include "common/plan/planner.h"

namespace tlcoord {

// What a refusal suggests. Every change that these name has been planned, and works. Each returns "", or text
// that begins with "; ".

// Layouts of the first size in `sizes` that has any, nearest to the job's own first.
std::string suggest_layouts(const v1::Job& job, const std::vector<int>& sizes,
                            const MemoryCheck& check_memory);

// Changes of one key each that make the job fit in memory. `plans` says whether a changed job does.
std::string suggest_settings(const v1::Job& job, const std::function<bool(const v1::Job&)>& plans);

// `size` and the sizes just below it, then halvings down to one rank.
std::vector<int> sizes_down_from(int size);

}  // namespace tlcoord
