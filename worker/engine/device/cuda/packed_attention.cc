#include "worker/engine/device/cuda/packed_attention.h"

#include <algorithm>
#include <vector>

#include "worker/engine/device/cuda/kernels/kernels.h"

namespace tlcoord::cuda {
namespace {

Tensor as_column(const Tensor& tensor) { return tensor.reshaped(tensor.elements(), 1); }

// Each group fits the regrouping memory.
std::vector<SequenceGroup> group_by_length(const AttentionTensors& packed) {
  const AttentionShape& shape = packed.shape;
  const RegroupedRow row{shape.heads, shape.kv_heads(), packed.head_width(), size_of(packed.qkv.dtype),
                         static_cast<bool>(packed.d_qkv)};
  const int64_t most_tokens = (shape.regrouping.bytes() - kRegroupingSlackBytes) / row.bytes();
  TL_ASSERT(most_tokens >= shape.sequence_length);

  const std::vector<int64_t> lengths = padded_lengths(shape.sequence_length);
  std::vector<SequenceGroup> open(lengths.size());
  std::vector<SequenceGroup> groups;
  int32_t first_row = 0;
  for (const int32_t length : shape.packed_lengths) {
    const auto padded = std::ranges::lower_bound(lengths, length);
    SequenceGroup& group = open.at(padded - lengths.begin());
    group.padded_length = *padded;
    group.first_rows[group.count] = first_row;
    group.lengths[group.count] = length;
    ++group.count;
    first_row += length;
    if (group.count < std::min(kMostRegroupedSequences, most_tokens / *padded)) continue;
    groups.push_back(group);
    group.count = 0;
  }
  TL_ASSERT(first_row == packed.out.rows);
  for (const SequenceGroup& group : open) {
    if (group.count > 0) groups.push_back(group);
  }
  return groups;
}

}  // namespace

void run_packed_attention(const Queue& queue, const AttentionTensors& packed,
                          const std::function<void(const AttentionTensors&)>& attend) {
  for (const SequenceGroup& group : group_by_length(packed)) {
    Queue memory{queue.stream, packed.shape.regrouping};
    const int64_t rows = group.count * group.padded_length;
    const auto take_like = [&](const Tensor& tensor) { return memory.take(tensor.dtype, rows, tensor.cols); };
    const auto padded_copy = [&](const Tensor& tensor) {
      const Tensor copy = take_like(tensor);
      pad_sequences(queue, group, 1, tensor, copy);
      return copy;
    };
    AttentionTensors padded{
        .shape = packed.shape, .qkv = padded_copy(packed.qkv), .log_sum_exp = take_like(packed.log_sum_exp)};
    padded.shape.sequence_length = group.padded_length;
    padded.shape.packed_lengths = {};
    const int64_t heads = packed.shape.heads;
    if (packed.d_qkv) {
      // The padding's output gradient is zero, so it adds nothing to the gradients of the keys and values.
      padded.out = padded_copy(packed.out);
      padded.d_out = padded_copy(packed.d_out);
      padded.d_qkv = take_like(packed.d_qkv);
      pad_sequences(queue, group, heads, as_column(packed.log_sum_exp), as_column(padded.log_sum_exp));
      attend(padded);
      pack_sequences(queue, group, 1, padded.d_qkv, packed.d_qkv);
    } else {
      // The padding comes last, so no real query sees it.
      padded.out = take_like(packed.out);
      attend(padded);
      pack_sequences(queue, group, 1, padded.out, packed.out);
      pack_sequences(queue, group, heads, as_column(padded.log_sum_exp), as_column(packed.log_sum_exp));
    }
  }
}

}  // namespace tlcoord::cuda
