#include "worker/engine/model/attention.h"

namespace tlcoord {

Attention::Attention(const AttentionSpec& spec, const AttentionSpec::Buffers& buffers,
                     const ParameterLayout& layout, int tp)
    : buffers_(buffers),
      shape_{.heads = spec.heads / tp,
             .scale = spec.score_scale,
             .group = spec.heads / spec.kv_heads,
             .window = spec.window},
      rope_(spec.rope),
      norm_(spec.norm, layout),
      qkv_(spec.qkv, layout),
      output_(spec.output, buffers.output, layout) {
  if (spec.qk_norms) qk_norm_.emplace(spec, buffers, layout);
}

void Attention::forward(const Frame& frame, Tensor x, std::optional<Tensor> y) {
  const TokenBatch& batch = frame.batch;
  const AttentionShape shape = shape_for(frame);
  const Tensor normed = frame[buffers_.normed];      // [T, hidden]
  const Tensor qkv = frame[buffers_.qkv];            // [T, (heads + 2 × kv_heads) × head_dim]
  const Tensor attended = frame[buffers_.attended];  // [T, heads × head_dim]

  norm_.forward(frame, x, normed, frame[buffers_.norm_stats]);
  qkv_.forward(frame, normed, qkv);
  if (qk_norm_) qk_norm_->forward(frame, qkv);
  if (rope_) frame.kernels.rope(qkv, shape, cos_sin_cache(frame), batch.positions, /*backward=*/false);
  if (batch.decoding) {
    const KvCache cache{frame.whole(buffers_.kv_cache), batch.decoding->cached_sequences,
                        batch.decoding->sequences, batch.positions};
    frame.kernels.attend_to_cache(qkv, shape, cache, attended);
  } else {
    frame.kernels.attention(qkv, shape, attended, frame[buffers_.log_sum_exp]);
  }
  output_.forward(frame, attended, x, y);  // y = x + the output projection
}

void Attention::recompute_cheap(const Frame& frame, Tensor x) {
  norm_.forward(frame, x, frame[buffers_.normed], frame[buffers_.norm_stats]);
}

// The forward pass from the bottom up.
void Attention::backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) {
  const AttentionShape shape = shape_for(frame);
  const Tensor qkv = frame[buffers_.qkv];
  const Tensor attended = frame[buffers_.attended];
  const Tensor d_attended = frame[buffers_.d_attended];
  const Tensor d_qkv = frame[buffers_.d_qkv];
  const Tensor d_normed = frame[buffers_.d_normed];

  output_.backward(frame, attended, y, d_hidden, d_attended);
  frame.kernels.attention_backward(qkv, attended, frame[buffers_.log_sum_exp], d_attended, shape, d_qkv);
  if (rope_) frame.kernels.rope(d_qkv, shape, cos_sin_cache(frame), frame.batch.positions, /*backward=*/true);
  if (qk_norm_) qk_norm_->backward(frame, d_qkv);
  qkv_.backward(frame, frame[buffers_.normed], d_qkv, d_normed, stash_in(frame, qkv));
  norm_.add_backward(frame, x, frame[buffers_.norm_stats], d_normed, d_hidden);
}

void Attention::deferred_backward(const Frame& frame, Tensor x, Tensor y) {
  if (frame.checkpointing() == Checkpointing::kSelective) recompute_cheap(frame, x);
  const Tensor stashed_d_qkv = frame[buffers_.qkv];
  output_.deferred_backward(frame, frame[buffers_.attended], y);
  qkv_.add_weight_gradients(frame, frame[buffers_.normed], stashed_d_qkv);
}

AttentionShape Attention::shape_for(const Frame& frame) const {
  AttentionShape shape = shape_;
  shape.sequence_length = frame.batch.sequence_length;
  shape.packed_lengths = frame.batch.packed_lengths;
  shape.regrouping = frame.whole(frame.workspace.layout().regrouping);
  return shape;
}

Tensor Attention::cos_sin_cache(const Frame& frame) const {
  return frame.whole(frame.workspace.layout().cos_sin_caches.at(rope_.value()));
}

}  // namespace tlcoord
