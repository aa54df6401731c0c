#pragma once

#include "worker/engine/model/block.h"

namespace tlcoord {

// RMSNorm or LayerNorm over each row.
class Norm {
 public:
  Norm(const NormSpec& spec, const ParameterLayout& layout)
      : gain_(find_weight(layout, spec.weight_name())),
        epsilon_(spec.epsilon),
        gain_offset_(spec.gain_offset) {
    if (spec.has_bias) bias_ = find_weight(layout, spec.bias_name());
  }

  void forward(const Frame& frame, Tensor x, Tensor y, Tensor stats) const {
    frame.kernels.norm(x, frame[gain_].value, gain_offset_, frame[bias_].value, epsilon_, y, stats);
  }
  // Sets dx.
  void backward(const Frame& frame, Tensor x, Tensor stats, Tensor dy, Tensor dx) const {
    frame.kernels.norm_backward(dy, x, stats, frame[gain_], gain_offset_, frame[bias_], dx, false);
  }
  // Adds to dx, which already holds the gradient that the residual connection carries around the block.
  void add_backward(const Frame& frame, Tensor x, Tensor stats, Tensor dy, Tensor dx) const {
    frame.kernels.norm_backward(dy, x, stats, frame[gain_], gain_offset_, frame[bias_], dx, true);
  }

 private:
  WeightRef gain_;
  std::optional<WeightRef> bias_;
  float epsilon_;
  float gain_offset_;
};

}  // namespace tlcoord
