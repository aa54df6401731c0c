#include "worker/engine/model/linear.h"

namespace tlcoord {

Linear::Linear(const LinearSpec& spec, const ParameterLayout& layout, BiasGradient bias_gradient)
    : parallelism_(spec.parallelism),
      weight_(find_weight(layout, spec.weight_name())),
      bias_gradient_(bias_gradient) {
  if (spec.has_bias) bias_ = find_weight(layout, spec.bias_name());
  if (spec.adapters && spec.has_trained_weights()) adapters_.emplace(spec, layout);
}

void Linear::forward(const Frame& frame, Tensor x, Tensor y, Tensor residual) const {
  const bool is_row_parallel = parallelism_ == LinearSpec::Parallelism::kRow;
  if (is_row_parallel && frame.tp.rank() > 0) {
    // The bias and the residual belong in the sum once, so only the first rank adds them.
    frame.kernels.linear(x, frame[weight_].value, {}, {}, y);
  } else {
    frame.kernels.linear(x, frame[weight_].value, frame[bias_].value, residual, y);
  }
  if (adapters_) adapters_->forward(frame, x, y);
  if (is_row_parallel) frame.all_reduce_over_tp(y);
}

void Linear::backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx, std::optional<Tensor> stash) const {
  if (stash) {
    frame.device.copy(dy, *stash);
  } else if (frame[weight_].gradient) {
    add_weight_gradients(frame, x, dy);
  }
  frame.kernels.linear_input_gradient(dy, frame[weight_].value, dx);
  if (adapters_) adapters_->backward(frame, x, dy, dx);
  if (parallelism_ == LinearSpec::Parallelism::kColumn) frame.all_reduce_over_tp(dx);
}

void Linear::add_weight_gradients(const Frame& frame, Tensor x, Tensor dy) const {
  frame.kernels.linear_weight_gradient(dy, x, frame[weight_].gradient);
  if (bias_ && bias_gradient_ == BiasGradient::kByLinear) frame.kernels.add_rows(dy, bias_gradient(frame));
}

}  // namespace tlcoord
