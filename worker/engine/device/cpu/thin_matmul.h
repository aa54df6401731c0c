#pragma once

#include <vector>

#include "worker/engine/device/tensor.h"

// A linear layer on a few rows, as when generating. It reads each weight from memory once, in the type that
// it is held in.
namespace tlcoord::cpu {

// Up to here, packing the weights costs more than it saves.
inline constexpr int64_t kMostThinRows = 64;
// Parts of the output whose width is a multiple of this waste no work.
inline constexpr int64_t kThinColumns = 48;

// The rows of x as words (see words-inl.h), in the order that thin_matmul reads them. One object can serve
// many calls, and keeps its memory between them.
class ThinInput {
 public:
  void pack(Tensor x, const Tensor& weight);  // for weights of the same type as `weight`

  int64_t rows() const { return rows_; }
  int64_t depth() const { return depth_; }  // in words
  bool has_pairs() const { return has_pairs_; }
  const float* values() const { return values_; }

 private:
  int64_t rows_ = 0;
  int64_t depth_ = 0;
  bool has_pairs_ = false;
  std::vector<float> memory_;
  float* values_ = nullptr;  // the first cache line that begins in memory_
};

// y[:, cols] = x · weight[cols]ᵀ + bias + residual. The last two are optional. The order of an element's sum
// depends only on x's shape and the operands' types.
void thin_matmul(const ThinInput& x, Tensor weight, Tensor bias, Tensor residual, Range cols, Tensor y);

}  // namespace tlcoord::cpu
