#include "worker/engine/model/mlp.h"

namespace tlcoord {

Mlp::Mlp(const MlpSpec& spec, const MlpSpec::Buffers& buffers, const ParameterLayout& layout, int tp)
    : buffers_(buffers),
      gate_(spec.gate),
      norm_(spec.norm, layout),
      up_(spec.up, layout, tp, spec.gate ? Linear::BiasGradient::kByLinear : Linear::BiasGradient::kByCaller),
      output_(spec.output, buffers.output, layout, tp) {}

void Mlp::forward(const Frame& frame, Tensor x, std::optional<Tensor> y) {
  norm_.forward(frame, x, frame[buffers_.normed], frame[buffers_.norm_stats]);  // [T, hidden]
  up_.forward(frame, frame[buffers_.normed], frame[buffers_.up]);  // [T, intermediate], twice with a gate
  activate(frame);                                                 // [T, intermediate]
  output_.forward(frame, frame[buffers_.activated], x, y);         // y = x + the down projection
}

void Mlp::activate(const Frame& frame) const {
  if (gate_) {
    frame.kernels.glu(*gate_, frame[buffers_.up], frame[buffers_.activated]);
  } else {
    frame.kernels.gelu(frame[buffers_.up], frame[buffers_.activated]);
  }
}

void Mlp::recompute_cheap(const Frame& frame, Tensor x) {
  norm_.forward(frame, x, frame[buffers_.normed], frame[buffers_.norm_stats]);
  activate(frame);
}

// The forward pass from the bottom up.
void Mlp::backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) {
  const Tensor up = frame[buffers_.up];
  const Tensor d_activated = frame[buffers_.d_activated];
  const Tensor d_up = frame[buffers_.d_up];  // without a gate, the same memory as d_activated
  const Tensor d_normed = frame[buffers_.d_normed];

  output_.backward(frame, frame[buffers_.activated], y, d_hidden, d_activated);
  if (gate_) {
    frame.kernels.glu_backward(*gate_, up, d_activated, d_up);
  } else if (const Tensor d_bias = up_.bias_gradient(frame)) {
    frame.kernels.gelu_and_bias_backward(up, d_up, d_bias);
  } else {
    frame.kernels.gelu_backward(up, d_up);
  }
  up_.backward(frame, frame[buffers_.normed], d_up, d_normed, stash_in(frame, up));
  norm_.add_backward(frame, x, frame[buffers_.norm_stats], d_normed, d_hidden);
}

void Mlp::deferred_backward(const Frame& frame, Tensor x, Tensor y) {
  if (frame.checkpointing() == Checkpointing::kSelective)
    norm_.forward(frame, x, frame[buffers_.normed], frame[buffers_.norm_stats]);
  const Tensor stashed_d_up = frame[buffers_.up];
  output_.deferred_backward(frame, frame[buffers_.activated], y);
  up_.add_weight_gradients(frame, frame[buffers_.normed], stashed_d_up);
}

}  // namespace tlcoord
