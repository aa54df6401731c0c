#pragma once

#include "worker/engine/model/adapters.h"

namespace tlcoord {

// A column- or row-parallel linear layer, with its TP collectives: a row-parallel layer sums its output, and
// a column-parallel layer sums the gradient of its input. With LoRA its own weights are frozen.
class Linear {
 public:
  // A caller whose next kernel also yields the bias's gradient passes kByCaller.
  enum class BiasGradient { kByLinear, kByCaller };

  Linear(const LinearSpec& spec, const ParameterLayout& layout, int tp,
         BiasGradient bias_gradient = BiasGradient::kByLinear);

  // y = x · weightᵀ + bias, and optionally + residual
  void forward(const Frame& frame, Tensor x, Tensor y, Tensor residual = {}) const;

  // Sets dx, and adds to the gradients of the weight and the bias. Given a `stash` of dy's shape, it defers
  // those two: it copies dy there, for a later call of add_weight_gradients.
  void backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx, std::optional<Tensor> stash) const;
  void add_weight_gradients(const Frame& frame, Tensor x, Tensor dy) const;

  // Empty without a bias, or with a frozen one.
  Tensor bias_gradient(const Frame& frame) const { return frame[bias_].gradient; }

 private:
  void column_parallel_backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx,
                                bool has_weight_gradients) const;
  void row_parallel_backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx,
                             bool has_weight_gradients) const;
  // Both have all tokens.
  void add_gradients_of(const Frame& frame, Tensor x, Tensor dy) const;

  bool is_row_parallel_;
  WeightRef weight_;
  std::optional<WeightRef> bias_;
  BiasGradient bias_gradient_;
  std::optional<Adapters> adapters_;
};

// `spare` if the schedule defers weight gradients: a saved activation that the backward pass has finished
// with.
inline std::optional<Tensor> stash_in(const Frame& frame, Tensor spare) {
  return frame.defers_weight_gradients ? std::optional(spare) : std::nullopt;
}

}  // namespace tlcoord
