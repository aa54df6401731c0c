#pragma once

#include <cstdint>
#include <cstring>

namespace tlcoord::cpu {

// to[c][r] = from[r][c], where rows lie the strides apart. Highway has no transposition, so this uses the
// compiler's vectors.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t cols, float* to,
                      int64_t to_stride) {
  using Four [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = float;
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_cols = cols / 4 * 4;
  for (int64_t r = 0; r < whole_rows; r += 4) {
    for (int64_t c = 0; c < whole_cols; c += 4) {
      const auto in = [&](int64_t i) -> Four {
        return *reinterpret_cast<const Four*>(from + (r + i) * from_stride + c);
      };
      const auto out = [&](int64_t i, Four values) {
        *reinterpret_cast<Four*>(to + (c + i) * to_stride + r) = values;
      };
      const Four top_left = __builtin_shufflevector(in(0), in(1), 0, 4, 1, 5);
      const Four top_right = __builtin_shufflevector(in(0), in(1), 2, 6, 3, 7);
      const Four low_left = __builtin_shufflevector(in(2), in(3), 0, 4, 1, 5);
      const Four low_right = __builtin_shufflevector(in(2), in(3), 2, 6, 3, 7);
      out(0, __builtin_shufflevector(top_left, low_left, 0, 1, 4, 5));
      out(1, __builtin_shufflevector(top_left, low_left, 2, 3, 6, 7));
      out(2, __builtin_shufflevector(top_right, low_right, 0, 1, 4, 5));
      out(3, __builtin_shufflevector(top_right, low_right, 2, 3, 6, 7));
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole_cols : 0; c < cols; ++c)
      to[c * to_stride + r] = from[r * from_stride + c];
  }
}

}  // namespace tlcoord::cpu
