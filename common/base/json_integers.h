#pragma once

#include <algorithm>

#include "common/base/json.h"

namespace tlcoord {

// The JSON library converts any number to any integer type without a check, which is undefined for a number
// such as 1e300. Readers of files that may have been damaged or edited check with these first.

// Counts up to this can be added and doubled without overflow.
inline constexpr int64_t kLargestCount = int64_t{1} << 60;

// Whether it is an integer from 0 to `most`.
inline bool is_count(const Json& value, int64_t most = kLargestCount) {
  return value.is_number_integer() && value.get<uint64_t>() <= static_cast<uint64_t>(most);
}

// Whether every number in it, at any depth, is written as an integer.
inline bool has_only_integers(const Json& json) {
  return json.is_structured() ? std::all_of(json.begin(), json.end(), has_only_integers)
                              : !json.is_number_float();
}

}  // namespace tlcoord
