#pragma once

#include <vector>

#include "worker/engine/model/block.h"

namespace tlcoord {

// The LoRA adapters of one linear layer, on one TP rank. Each adds scale · x·Aᵀ·Bᵀ to some columns of the
// layer's output. Under TP these are partial sums exactly where the layer's own are, so the layer's
// collectives cover them.
class Adapters {
 public:
  // The layer must have at least one. `output_shards` ranks divide its outputs.
  Adapters(const LinearSpec& layer, const ParameterLayout& layout, int output_shards);

  // Adds to y.
  void forward(const Frame& frame, Tensor x, Tensor y) const;
  // Adds to dx, and to the gradients of A and B.
  void backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx) const;

 private:
  struct Part {
    WeightRef b;
    Range low_rank_cols;
    Range output_cols;
  };

  Tensor compute_low_rank(const Frame& frame, Tensor x) const;
  Tensor cut_to_size(const Frame& frame, const Buffer& buffer) const;

  WeightRef a_;  // of all parts
  float scale_;
  std::vector<Part> parts_;
};

}  // namespace tlcoord
