#include "worker/engine/model/attention.h"
#include "worker/engine/model/context_exchange.h"

namespace tlcoord {

namespace {

// Attention skips the padding at the end of a micro-batch. This zeroes those rows of an output, and returns
// the others.
Tensor without_padding(const Frame& frame, Tensor output) {
  const int64_t tokens = frame.batch.sequence_tokens;
  if (tokens < output.rows) frame.device.clear(output.row_range({tokens, output.rows}));
  return output.first_rows(tokens);
}

}  // namespace

Attention::Attention(const AttentionSpec& spec, const AttentionSpec::Buffers& buffers,
                     const ParameterLayout& layout, int tp)
    : buffers_(buffers),
      heads_(spec.head_counts().on_tp_rank(tp)),
      shape_{
          .heads = heads_.heads, .scale = spec.score_scale, .group = heads_.group(), .window = spec.window},
      rope_(spec.rope),
      norm_(spec.norm, layout),
      qkv_(spec.qkv, layout, tp),
      output_(spec.output, buffers.output, layout, tp) {
  if (spec.qk_norms) qk_norm_.emplace(spec, buffers, layout);
}

void Attention::forward(const Frame& frame, Tensor x, std::optional<Tensor> y) {
  const TokenBatch& batch = frame.batch;
  const Tensor normed = frame[buffers_.normed];      // [T, hidden]
  const Tensor qkv = frame[buffers_.qkv];            // [T, (heads + 2 × kv_heads) × head_dim]
  const Tensor attended = frame[buffers_.attended];  // [T, heads × head_dim]

  norm_.forward(frame, x, normed, frame[buffers_.norm_stats]);
  qkv_.forward(frame, normed, qkv);
  if (qk_norm_) qk_norm_->forward(frame, qkv);
  if (rope_) frame.kernels.rope(qkv, shape_, cos_sin_cache(frame), batch.positions, /*backward=*/false);
  if (batch.decoding) {
    const KvCache cache{frame.whole(buffers_.kv_cache), batch.decoding->cached_sequences,
                        batch.decoding->sequences, batch.positions};
    frame.kernels.attend_to_cache(qkv, shape_, cache, attended);
  } else {
    attend(frame);
  }
  output_.forward(frame, attended, x, y);  // y = x + the output projection
}

void Attention::recompute_cheap(const Frame& frame, Tensor x) {
  norm_.forward(frame, x, frame[buffers_.normed], frame[buffers_.norm_stats]);
}

// The forward pass from the bottom up.
void Attention::backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) {
  const Tensor attended = frame[buffers_.attended];
  const Tensor d_attended = frame[buffers_.d_attended];
  const Tensor d_qkv = frame[buffers_.d_qkv];
  const Tensor d_normed = frame[buffers_.d_normed];

  output_.backward(frame, attended, y, d_hidden, d_attended);
  attend_backward(frame);
  if (rope_)
    frame.kernels.rope(d_qkv, shape_, cos_sin_cache(frame), frame.batch.positions, /*backward=*/true);
  if (qk_norm_) qk_norm_->backward(frame, d_qkv);
  qkv_.backward(frame, frame[buffers_.normed], d_qkv, d_normed, stash_in(frame, stash_for_d_qkv(frame)));
  norm_.add_backward(frame, x, frame[buffers_.norm_stats], d_normed, d_hidden);
}

void Attention::deferred_backward(const Frame& frame, Tensor x, Tensor y) {
  if (frame.checkpointing() == Checkpointing::kSelective) recompute_cheap(frame, x);

  output_.deferred_backward(frame, frame[buffers_.attended], y);
  qkv_.add_weight_gradients(frame, frame[buffers_.normed], stash_for_d_qkv(frame));
}

// From qkv to attended.
void Attention::attend(const Frame& frame) const {
  const bool has_cp = frame.cp.size() > 1;
  const ContextExchange exchange(frame, buffers_.context);
  const Tensor qkv = frame[has_cp ? buffers_.context.qkv : buffers_.qkv];
  const Tensor attended = frame[has_cp ? buffers_.context.attended : buffers_.attended];
  const int64_t tokens = frame.batch.sequence_tokens;

  if (has_cp) exchange.deal_qkv(frame[buffers_.qkv], qkv);
  frame.kernels.attention(qkv.first_rows(tokens), attending_shape(frame), without_padding(frame, attended),
                          frame[buffers_.log_sum_exp].first_rows(tokens));
  if (has_cp) exchange.collect_attended(attended, frame[buffers_.attended]);
}

// From d_attended to d_qkv.
void Attention::attend_backward(const Frame& frame) const {
  const bool has_cp = frame.cp.size() > 1;
  const ContextExchange exchange(frame, buffers_.context);
  const Tensor qkv = frame[has_cp ? buffers_.context.qkv : buffers_.qkv];
  const Tensor attended = frame[has_cp ? buffers_.context.attended : buffers_.attended];
  const Tensor d_attended = frame[has_cp ? buffers_.context.d_attended : buffers_.d_attended];
  const Tensor d_qkv = frame[has_cp ? buffers_.context.d_qkv : buffers_.d_qkv];
  const int64_t tokens = frame.batch.sequence_tokens;

  if (has_cp) exchange.deal_d_attended(frame[buffers_.d_attended], d_attended);
  frame.kernels.attention_backward(
      qkv.first_rows(tokens), attended.first_rows(tokens), frame[buffers_.log_sum_exp].first_rows(tokens),
      d_attended.first_rows(tokens), attending_shape(frame), without_padding(frame, d_qkv));
  if (has_cp) exchange.collect_d_qkv(d_qkv, frame[buffers_.d_qkv]);
}

// The saved Q, K and V, which the backward pass has finished with by then.
Tensor Attention::stash_for_d_qkv(const Frame& frame) const {
  return frame[frame.cp.size() > 1 ? buffers_.context.qkv : buffers_.qkv].first_elements_as(
      frame[buffers_.qkv]);
}

AttentionShape Attention::attending_shape(const Frame& frame) const {
  const HeadCounts dealt = heads_.on_cp_rank(frame.cp.size());
  AttentionShape shape = shape_;
  shape.heads = dealt.heads;
  shape.group = dealt.group();
  shape.sequence_length = frame.batch.sequence_length;
  shape.packed_lengths = frame.batch.packed_lengths;
  shape.regrouping = frame.whole(frame.workspace.layout().regrouping);
  return shape;
}

Tensor Attention::cos_sin_cache(const Frame& frame) const {
  return frame.whole(frame.workspace.layout().cos_sin_caches.at(rope_.value()));
}

}  // namespace tlcoord
