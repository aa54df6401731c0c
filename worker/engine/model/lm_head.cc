#include "worker/engine/model/lm_head.h"
#include "worker/engine/model/tp_collectives.h"

namespace tlcoord {

LmHead::LmHead(const LmHeadSpec& spec, const LmHeadSpec::Buffers& buffers, const ParameterLayout& layout)
    : buffers_(buffers),
      norm_(spec.norm, layout),
      table_(find_weight(layout, spec.table.name)),
      soft_cap_(spec.soft_cap),
      loss_(buffers.logit_stats) {}

void LmHead::forward(const Frame& frame, Tensor x, std::optional<Tensor> /*y*/) {
  if (frame.batch.mode == Mode::kScoring) add_loss(frame, x);
  if (frame.batch.decoding) sample(frame, *frame.batch.decoding, x);
}

void LmHead::backward(const Frame& frame, Tensor x, Tensor /*y*/, Tensor d_hidden) {
  add_loss(frame, x);
  Tensor d_normed = frame[buffers_.d_normed].first_rows(frame.batch.targets.rows);
  const TpCollectives tp(frame);
  // An all-reduce needs only the counted rows, and a reduce-scatter all.
  if (!tp.is_sequence_parallel()) tp.sum(d_normed);
  if (const auto& counted = frame.batch.counted) {
    // Back to a row for each token, in a buffer that is free by now.
    frame.kernels.embed(counted->indices, d_normed, 0, frame[buffers_.normed], /*accumulate=*/false);
    d_normed = frame[buffers_.normed];
  }
  if (tp.is_sequence_parallel()) d_normed = tp.sum(d_normed);
  norm_.backward(frame, x, frame[buffers_.norm_stats], d_normed, d_hidden);
}

// When training, it also adds to the table's gradient, and leaves this rank's part of the gradient in
// d_normed, with a row for each counted token.
void LmHead::add_loss(const Frame& frame, Tensor x) const {
  const bool trains = frame.batch.mode == Mode::kTraining;
  const TpCollectives tp(frame);
  norm_.forward(frame, x, tp.own_rows(frame[buffers_.normed]), frame[buffers_.norm_stats]);
  tp.gather_in_place(frame[buffers_.normed]);
  const Tensor counted = counted_rows_of(frame, frame[buffers_.normed]);
  const int64_t at_once = buffers_.logits.rows;
  for (int64_t index = 0; index < ceil_div(counted.rows, at_once); ++index) {
    const Range rows = chunk(counted.rows, at_once, index);
    const Tensor normed = counted.row_range(rows);
    const Tensor logits = frame.whole(buffers_.logits).first_rows(rows.size());
    const Tensor slopes =
        trains && soft_cap_ ? frame.whole(buffers_.soft_cap_slopes).first_rows(rows.size()) : Tensor();
    compute_logits(frame, normed, logits, slopes);
    loss_.add(frame, {logits, table_.rows, frame.batch.targets.row_range(rows)});
    if (!trains) continue;

    const Tensor d_logits = logits;
    if (soft_cap_) frame.kernels.multiply(slopes, d_logits);
    if (frame[table_].gradient)
      frame.kernels.linear_weight_gradient(d_logits, normed, frame[table_].gradient);
    frame.kernels.linear_input_gradient(d_logits, frame[table_].value,
                                        frame[buffers_.d_normed].row_range(rows));
  }
}

// The gathered rows lie in d_normed, where each is last read just before its gradient replaces it.
Tensor LmHead::counted_rows_of(const Frame& frame, Tensor normed) const {
  if (!frame.batch.counted) return normed;
  const Tensor gathered = frame[buffers_.d_normed].first_rows(frame.batch.counted->rows.rows);
  frame.kernels.embed(frame.batch.counted->rows, normed, 0, gathered, /*accumulate=*/false);
  return gathered;
}

void LmHead::sample(const Frame& frame, const DecodingInputs& decoding, Tensor x) const {
  const int64_t count = decoding.last_rows.rows;
  if (count == 0) return;
  const Tensor last_hidden = frame.whole(buffers_.last_hidden).first_rows(count);
  const Tensor normed = frame.whole(buffers_.normed).first_rows(count);
  const Tensor all_logits = frame.whole(buffers_.logits).first_rows(frame.tp.size() * count);

  frame.kernels.embed(decoding.last_rows, x, 0, last_hidden,
                      /*accumulate=*/false);  // gathers those rows of x
  norm_.forward(frame, last_hidden, normed, frame.whole(buffers_.norm_stats).first_rows(count));
  compute_logits(frame, normed, all_logits.row_range(chunk(all_logits.rows, count, frame.tp.rank())), {});
  frame.tp.all_gather(all_logits, frame.device.compute_stream());
  frame.kernels.sample_tokens(all_logits, decoding.sampling, decoding.seeds, decoding.sampled);
}

void LmHead::compute_logits(const Frame& frame, Tensor normed, Tensor logits, Tensor soft_cap_slopes) const {
  frame.kernels.linear(normed, frame[table_].value, {}, {}, logits);
  if (soft_cap_) frame.kernels.soft_cap(*soft_cap_, logits, soft_cap_slopes);
}

}  // namespace tlcoord
