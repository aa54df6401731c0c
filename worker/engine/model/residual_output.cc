#include "worker/engine/model/residual_output.h"

namespace tlcoord {
namespace {

// The projection stashes its gradient in y. Selective checkpointing still needs y to recompute the next
// block's norm, so then this one weight gradient is not deferred.
bool defers_projection(const Frame& frame) {
  return frame.defers_weight_gradients && frame.checkpointing() == Checkpointing::kNone;
}

}  // namespace

ResidualOutput::ResidualOutput(const ResidualOutputSpec& spec, const ResidualOutputSpec::Buffers& buffers,
                               const ParameterLayout& layout, int tp)
    : buffers_(buffers), projection_(spec.projection, layout, tp) {
  if (spec.post_norm) post_norm_.emplace(*spec.post_norm, layout);
}

void ResidualOutput::forward(const Frame& frame, Tensor activations, Tensor x,
                             std::optional<Tensor> y) const {
  if (!post_norm_) {
    if (y) projection_.forward(frame, activations, *y, x);
    return;
  }
  projection_.forward(frame, activations, frame[buffers_.projected]);
  // A recomputation needs only the norm's statistics, so its output goes to a buffer that is free just now.
  post_norm_->forward(frame, frame[buffers_.projected], y ? *y : frame[buffers_.d_projected],
                      frame[buffers_.norm_stats]);
  if (y) frame.kernels.add(x, 1, *y);
}

void ResidualOutput::backward(const Frame& frame, Tensor activations, Tensor y, Tensor dy,
                              Tensor d_activations) const {
  Tensor d_projected = dy;
  if (post_norm_) {
    d_projected = frame[buffers_.d_projected];
    post_norm_->backward(frame, frame[buffers_.projected], frame[buffers_.norm_stats], dy, d_projected);
  }
  projection_.backward(frame, activations, d_projected, d_activations,
                       defers_projection(frame) ? std::optional(y) : std::nullopt);
}

void ResidualOutput::deferred_backward(const Frame& frame, Tensor activations, Tensor y) const {
  if (defers_projection(frame)) projection_.add_weight_gradients(frame, activations, y);
}

}  // namespace tlcoord
