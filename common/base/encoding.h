#pragma once

#include <cmath>

#include "common/base/arithmetic.h"

namespace tlcoord {

// How a run of gradients, a multiple of 64 long, is packed for the wire. It is cut into blocks, of which the
// last may be short.
struct Encoding {
  enum class Kind {
    kExact,
    kBFloat16,
    kEightBits,  // an int8 for each value, then each block's float step: its largest magnitude / 127
    kOneBit,     // a bit for each value, set if it is negative, then each block's mean magnitude
    kTopK,       // each block's `kept` largest values as floats, then their places in it as uint16
  };
  static constexpr int64_t kQuantizedBlock = 256;
  static constexpr int64_t kLargestSparseBlock = 4096;

  Encoding(Kind how, int64_t count, double ratio = 1) : kind(how), elements(count) {
    if (kind != Kind::kTopK) return;
    block = std::min(elements, kLargestSparseBlock);
    kept = static_cast<int64_t>(std::ceil(ratio * static_cast<double>(block)));
  }

  int64_t blocks() const { return ceil_div(elements, block); }
  // Where the second array begins.
  int64_t first_bytes() const {
    if (kind == Kind::kTopK) return 4 * kept * blocks();
    if (kind == Kind::kOneBit) return elements / 8;
    if (kind == Kind::kEightBits) return elements;
    return (kind == Kind::kExact ? 4 : 2) * elements;
  }
  int64_t bytes() const {
    if (kind == Kind::kExact || kind == Kind::kBFloat16) return first_bytes();
    return round_up(first_bytes() + (kind == Kind::kTopK ? 2 * kept : 4) * blocks(), 16);
  }

  Kind kind;
  int64_t elements;
  int64_t block = kQuantizedBlock;
  int64_t kept = 0;
};

}  // namespace tlcoord
