#pragma once

#include "worker/engine/device/model_kernels.h"

namespace tlcoord::cpu {

inline int64_t rows_of(const MatrixView& view) {
  return view.is_transposed ? view.cols.size() : view.whole.rows;
}
inline int64_t cols_of(const MatrixView& view) {
  return view.is_transposed ? view.whole.rows : view.cols.size();
}

// out = a · b + addend + bias. The last two may be absent. The addend is laid out as `out`'s whole tensor,
// and may be it. Each of them may be fp32 or bf16, and b may also be fp16.
struct Matmul {
  MatrixView a;
  MatrixView b;
  MatrixView out;
  Tensor addend;
  Tensor bias;
};

// Parts whose sides are multiples of these waste no work.
inline constexpr int64_t kTallestStrip = 12;
inline constexpr int64_t kWidestPanel = 32;

// The most of an operand that a thread keeps packed, so that it stays near its core.
inline constexpr int64_t kMostKeptFloats = 256 << 10;

// How many floats one row of a, or one column of b, takes when it is packed.
int64_t depth_in_words(const Matmul& matmul);

// Parts with the same columns read the same panels of b, and parts with the same rows the same strips of a. A
// thread that takes several such parts in a row packs those only once, if they are small enough to keep.
struct SharedOperand {
  enum class Which { kNeither, kA, kB };
  Which which = Which::kNeither;
  int64_t id = 0;  // the same for the parts that share it, and never used again

  bool operator==(const SharedOperand&) const = default;
};

// One part of the output, on this thread. The order of an element's sum depends only on the depth and the
// operands' types. So rows may be cut anywhere, and columns at any multiple of kWidestPanel.
void multiply_part(const Matmul& matmul, Range rows, Range cols, SharedOperand shared = {});

}  // namespace tlcoord::cpu
