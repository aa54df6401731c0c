#include "worker/engine/model/adapters.h"

namespace tlcoord {

Adapters::Adapters(const LinearSpec& layer, const ParameterLayout& layout, int output_shards)
    : a_(find_weight(layout, layer.a_name(layer.adapters.value().adapted.at(0)))),
      scale_(static_cast<float>(layer.adapters.value().scale)) {
  const int64_t rank = layer.adapters.value().rank;
  for (const Range adapted : layer.adapters.value().adapted) {
    const WeightRef b = find_weight(layout, layer.b_name(adapted.begin));
    const int64_t own_size = b.span.size() / rank;
    const int64_t first = layer.size_of_outputs({0, adapted.begin}, output_shards);
    const int64_t index = std::ssize(parts_);
    parts_.push_back({b, {index * rank, (index + 1) * rank}, {first, first + own_size}});
  }
}

void Adapters::forward(const Frame& frame, Tensor x, Tensor y) const {
  const Tensor low_rank = compute_low_rank(frame, x);
  for (const Part& part : parts_) {
    frame.kernels.matmul({low_rank, part.low_rank_cols}, MatrixView(frame[part.b].value).transposed(),
                         {y, part.output_cols}, /*accumulate=*/true);
  }
}

void Adapters::backward(const Frame& frame, Tensor x, Tensor dy, Tensor dx) const {
  const Tensor low_rank = compute_low_rank(frame, x);  // so cheap that it is not saved
  const Tensor d_low_rank = cut_to_size(frame, frame.workspace.layout().d_low_rank);
  for (const Part& part : parts_) {
    const MatrixView own_dy(dy, part.output_cols);
    const Weight b = frame[part.b];
    frame.kernels.matmul(own_dy.transposed(), {low_rank, part.low_rank_cols}, b.gradient,
                         /*accumulate=*/true);
    frame.kernels.matmul(own_dy, b.value, {d_low_rank, part.low_rank_cols}, /*accumulate=*/false);
  }
  frame.kernels.scale(scale_, d_low_rank);
  frame.kernels.linear_weight_gradient(d_low_rank, x, frame[a_].gradient);
  frame.kernels.matmul(d_low_rank, frame[a_].value, dx, /*accumulate=*/true);
}

// scale · x·Aᵀ, [T, parts × rank]
Tensor Adapters::compute_low_rank(const Frame& frame, Tensor x) const {
  const Tensor low_rank = cut_to_size(frame, frame.workspace.layout().low_rank);
  frame.kernels.linear(x, frame[a_].value, {}, {}, low_rank);
  frame.kernels.scale(scale_, low_rank);
  return low_rank;
}

Tensor Adapters::cut_to_size(const Frame& frame, const Buffer& buffer) const {
  const int64_t cols = parts_.back().low_rank_cols.end;
  return frame[buffer].flat({0, frame.batch.size * cols}).reshaped(frame.batch.size, cols);
}

}  // namespace tlcoord
