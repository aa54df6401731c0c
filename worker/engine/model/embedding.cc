#include "worker/engine/model/embedding.h"
#include "worker/engine/model/tp_collectives.h"

namespace tlcoord {

Embedding::Embedding(const EmbeddingSpec& spec, const ParameterLayout& layout)
    : table_(find_weight(layout, spec.table.name)),
      scale_(spec.scale),
      padding_token_(spec.padding_token.value_or(kNoPaddingId)) {
  if (spec.learned_positions > 0) positions_ = find_weight(layout, EmbeddingSpec::kPositionsName);
}

void Embedding::forward(const Frame& frame, Tensor /*x*/, std::optional<Tensor> y) {
  if (!y) return;
  const TpCollectives tp(frame);
  const Tensor partial = tp.room_for_sums(*y);
  const Tensor table = frame[table_].value.first_rows(table_.rows.size());
  frame.kernels.embed(frame.batch.tokens, table, table_.rows.begin, partial, /*accumulate=*/false);
  if (scale_) frame.kernels.scale(scale_in(partial.dtype), partial);
  // Every rank has the whole table of positions, which belongs in the sum once.
  if (positions_ && frame.tp.rank() == 0)
    frame.kernels.embed(frame.batch.positions, frame[positions_].value, 0, partial, /*accumulate=*/true);
  tp.deliver(tp.sum(partial), *y);
}

void Embedding::backward(const Frame& frame, Tensor /*x*/, Tensor /*y*/, Tensor d_hidden) {
  if (!frame[table_].gradient) return;  // frozen
  const Tensor dy = TpCollectives(frame).gather(d_hidden);
  if (positions_)
    frame.kernels.embed_backward(frame.batch.positions, dy, 0, kNoPaddingId, frame[positions_].gradient);
  if (scale_) frame.kernels.scale(scale_in(dy.dtype), dy);
  const Tensor d_table = frame[table_].gradient.first_rows(table_.rows.size());
  frame.kernels.embed_backward(frame.batch.tokens, dy, table_.rows.begin, padding_token_, d_table);
}

// The factor is rounded to the weights' type first, as Transformers does.
float Embedding::scale_in(DType dtype) const {
  const auto scale = static_cast<float>(scale_.value());
  return dtype == DType::kBFloat16 ? static_cast<float>(BFloat16(scale)) : scale;
}

}  // namespace tlcoord
