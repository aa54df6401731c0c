#pragma once

#include <cstdint>
#include <cstring>

#include "worker/engine/device/sampling.h"

namespace tlcoord {

// The order in which a router prefers its experts, as one number that is larger for the better expert: by
// logit, and of equal logits the lower expert first. No two experts tie, even if logits are NaN.
TL_ON_ANY_DEVICE inline uint64_t preference_for(float logit, int expert) {
  const float one_zero = logit + 0.0F;  // turns -0 into +0
  uint32_t bits = 0;
  memcpy(&bits, &one_zero, sizeof(bits));
  const uint32_t ordered = (bits >> 31U) != 0 ? ~bits : bits | 0x80000000U;
  return uint64_t{ordered} << 32U | static_cast<uint32_t>(INT32_MAX - expert);
}

TL_ON_ANY_DEVICE inline int expert_in(uint64_t preference) {
  return INT32_MAX - static_cast<int>(preference & 0xFFFFFFFFU);
}

TL_ON_ANY_DEVICE inline float logit_in(uint64_t preference) {
  const auto ordered = static_cast<uint32_t>(preference >> 32U);
  const uint32_t bits = (ordered >> 31U) != 0 ? ordered & 0x7FFFFFFFU : ~ordered;
  float logit = 0;
  memcpy(&logit, &bits, sizeof(logit));
  return logit;
}

}  // namespace tlcoord
