#pragma once

#include "worker/engine/device/sampling.h"

namespace tlcoord {

// A row has vanished if this share of its squares is left once the earlier rows are taken out of it.
inline constexpr double kVanishedSquares = 1e-10;

// What a vanished row starts again from: noise that is the same on every rank.
TL_ON_ANY_DEVICE inline float fresh_direction(int64_t row, int64_t col) {
  uint64_t bits = (static_cast<uint64_t>(row + 1) << 40 ^ static_cast<uint64_t>(col)) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93;
  bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93;
  return (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-22F - 1;
}

}  // namespace tlcoord
