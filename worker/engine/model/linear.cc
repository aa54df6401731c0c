#include "worker/engine/model/linear.h"
#include "worker/engine/model/tp_collectives.h"

namespace tlcoord {

Linear::Linear(const LinearSpec& spec, const ParameterLayout& layout, int tp, BiasGradient bias_gradient)
    : is_row_parallel_(spec.parallelism == LinearSpec::Parallelism::kRow),
      weight_(find_weight(layout, spec.weight_name())),
      bias_gradient_(bias_gradient) {
  if (spec.has_bias) bias_ = find_weight(layout, spec.bias_name());
  if (spec.adapters && spec.has_trained_weights()) adapters_.emplace(spec, layout, is_row_parallel_ ? 1 : tp);
}

void Linear::forward(const Frame& frame, Tensor x, Tensor y, Tensor residual) const {
  const TpCollectives tp(frame);
  if (!is_row_parallel_) {
    const Tensor all_x = tp.gather(x);
    frame.kernels.linear(all_x, frame[weight_].value, frame[bias_].value, residual, y);
    if (adapters_) adapters_->forward(frame, all_x, y);
    return;
  }
  // The bias and the residual belong in the sum once, so only the first rank adds them. Under sequence
  // parallelism no rank has all of the residual, so each adds its own rows to the total.
  const bool is_first = frame.tp.rank() == 0;
  const Tensor partial = tp.room_for_sums(y);
  frame.kernels.linear(x, frame[weight_].value, is_first ? frame[bias_].value : Tensor(),
                       is_first && !tp.is_sequence_parallel() ? residual : Tensor(), partial);
  if (adapters_) adapters_->forward(frame, x, partial);
  tp.deliver(tp.sum(partial), y);
  if (residual && tp.is_sequence_parallel()) frame.kernels.add(residual, 1, y);
}

void Linear::backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx, std::optional<Tensor> stash) const {
  if (stash) frame.device.copy(dy, *stash);
  const bool has_weight_gradients = !stash && frame[weight_].gradient;
  if (is_row_parallel_) {
    row_parallel_backward(frame, x, dy, dx, has_weight_gradients);
  } else {
    column_parallel_backward(frame, x, dy, dx, has_weight_gradients);
  }
}

// The gather of x runs beside the matmul for dx, and the sum of dx beside the matmul for the weight's
// gradient.
void Linear::column_parallel_backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx,
                                      bool has_weight_gradients) const {
  using Timing = TpCollectives::Timing;
  const TpCollectives for_x(frame, Timing::kBesideKernels);
  const TpCollectives for_dx(frame, has_weight_gradients ? Timing::kBesideKernels : Timing::kAtOnce);
  const Tensor all_x = has_weight_gradients || adapters_ ? for_x.gather(x) : Tensor();
  const Tensor partial = for_dx.room_for_sums(dx);
  frame.kernels.linear_input_gradient(dy, frame[weight_].value, partial);
  if (for_x.is_sequence_parallel()) for_x.await();
  if (adapters_) adapters_->backward(frame, all_x, dy, partial);
  const Tensor total = for_dx.sum(partial);
  if (has_weight_gradients) add_gradients_of(frame, all_x, dy);
  for_dx.deliver(total, dx);
}

void Linear::row_parallel_backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx,
                                   bool has_weight_gradients) const {
  const Tensor all_dy = TpCollectives(frame).gather(dy);
  if (has_weight_gradients) add_gradients_of(frame, x, all_dy);
  frame.kernels.linear_input_gradient(all_dy, frame[weight_].value, dx);
  if (adapters_) adapters_->backward(frame, x, all_dy, dx);
}

void Linear::add_weight_gradients(const Frame& frame, Tensor x, Tensor dy) const {
  const TpCollectives tp(frame);
  if (is_row_parallel_) {
    add_gradients_of(frame, x, tp.gather(dy));
  } else {
    add_gradients_of(frame, tp.gather(x), dy);
  }
}

void Linear::add_gradients_of(const Frame& frame, Tensor x, Tensor dy) const {
  frame.kernels.linear_weight_gradient(dy, x, frame[weight_].gradient);
  if (bias_ && bias_gradient_ == BiasGradient::kByLinear) frame.kernels.add_rows(dy, bias_gradient(frame));
}

}  // namespace tlcoord
