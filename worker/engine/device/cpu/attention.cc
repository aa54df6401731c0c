// Causal attention, a block of queries at a time. Only one block's scores exist at once, and the backward
// pass recomputes them from the saved log-sum-exp.

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/transpose.h"
#include "worker/engine/device/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

// Queries at a time. It is a multiple of two vectors, and small so that few masked scores are computed.
constexpr int64_t kBlock = HWY_MAX(16, 2 * hn::MaxLanes(Wide()));

// Rows of floats that lie `stride` apart.
struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t index) const { return data + index * stride; }
  Matrix from_row(int64_t index) const { return {data + index * stride, stride}; }
  Matrix from_col(int64_t index) const { return {data + index, stride}; }
};

// c[m, n] = a[m, k] · b[k, n], or += with a given as its transpose. m is a multiple of 4, and n of two
// vectors.
template <bool kAddTransposed>
HWY_NOINLINE void multiply(Matrix a, Matrix b, Matrix c, int64_t m, int64_t n, int64_t k) {
  const Wide d;
  const int64_t down = kAddTransposed ? 1 : a.stride;
  const int64_t along = kAddTransposed ? a.stride : 1;
  const int64_t half = lanes();
  for (int64_t j = 0; j < n; j += 2 * half) {
    for (int64_t i = 0; i < m; i += 4) {
      const auto start = [&](int64_t r, int64_t at) HWY_ATTR {
        return kAddTransposed ? hn::Load(d, c[i + r] + j + at) : hn::Zero(d);
      };
      auto left0 = start(0, 0), left1 = start(1, 0), left2 = start(2, 0), left3 = start(3, 0);
      auto right0 = start(0, half), right1 = start(1, half), right2 = start(2, half), right3 = start(3, half);
      const float* from_a = a.data + i * down;
      const float* from_b = b.data + j;
#pragma GCC unroll 4
      for (int64_t p = 0; p < k; ++p, from_a += along, from_b += b.stride) {
        const auto b_left = hn::Load(d, from_b);
        const auto b_right = hn::Load(d, from_b + half);
        const auto add_row = [&](int64_t r, auto& left, auto& right) HWY_ATTR {
          const auto factor = hn::Set(d, from_a[r * down]);
          left = hn::MulAdd(factor, b_left, left);
          right = hn::MulAdd(factor, b_right, right);
        };
        add_row(0, left0, right0);
        add_row(1, left1, right1);
        add_row(2, left2, right2);
        add_row(3, left3, right3);
      }
      const auto put = [&](int64_t r, auto left, auto right) HWY_ATTR {
        hn::Store(left, d, c[i + r] + j);
        hn::Store(right, d, c[i + r] + j + half);
      };
      put(0, left0, right0);
      put(1, left1, right1);
      put(2, left2, right2);
      put(3, left3, right3);
    }
  }
}

// One head of keys and values in one sequence, and this thread's scratch for it. Packed matrices are padded
// with zeros to whole blocks and vectors, so that the matmuls have no edge cases.
class Head {
 public:
  Head(const Tensor& out, AttentionShape shape, Range rows, int64_t kv_head)
      : length(rows.size()),
        width(out.cols / shape.heads),
        padded_length(round_up(length, kBlock)),
        padded_width(round_up(width, 2 * lanes())),
        first_row_(rows.begin),
        kv_head_(kv_head),
        shape_(shape) {
    thread_local std::vector<float> scratch;
    free_ = aligned_floats(scratch, (8 * padded_width + 3 * kBlock) * wide_stride());
  }

  // The columns in `tensor` of one of the query heads that it serves.
  StridedRows of_query(const Tensor& tensor, int64_t member) const {
    return columns(tensor, query_head(member));
  }
  StridedRows keys(const Tensor& qkv) const { return columns(qkv, shape_.heads + kv_head_); }
  StridedRows values(const Tensor& qkv) const {
    return columns(qkv, shape_.heads + shape_.kv_heads() + kv_head_);
  }
  float& statistic(const Tensor& tensor, int64_t member, int64_t t) const {
    return row(tensor, first_row_ + t)[query_head(member)];
  }

  // The whole blocks of keys that a block of queries sees.
  Range keys_for(int64_t top) const { return {shape_.first_seen_by(top) / kBlock * kBlock, top + kBlock}; }
  // Those that one query sees, counted from there.
  Range visible(int64_t query, Range keys) const {
    return {shape_.first_seen_by(query) - keys.begin, query + 1 - keys.begin};
  }

  Matrix take_narrow(int64_t rows) { return take(rows, padded_width); }
  Matrix take_wide(int64_t rows) { return take(rows, wide_stride()); }

  Matrix take_zeros() {
    const Matrix zeros = take_narrow(padded_length);
    std::fill_n(zeros.data, padded_length * padded_width, 0.0F);
    return zeros;
  }

  Matrix take_padded() {
    return length < padded_length || width < padded_width ? take_zeros() : take_narrow(padded_length);
  }

  // A head's rows lie too far apart for the processor to foresee. So the loops that compute a row's softmax
  // also prefetch that row of what is written next.
  void prefetch_row(StridedRows matrix, int64_t t) const { prefetch(matrix[t], width); }

  Matrix pack(StridedRows source, float factor, Matrix packed) const {
    with_type(source.first, [&, n = width](const auto* from) HWY_ATTR {
      for (int64_t t = 0; t < length; ++t, from += source.stride) {
        prefetch(from + 8 * source.stride, n);
        for_each_vector(n, [=, to = packed[t]](auto d, int64_t i) HWY_ATTR {
          hn::Store(hn::Mul(load_wide(d, from + i), hn::Set(d, factor)), d, to + i);
        });
      }
    });
    return packed;
  }
  Matrix pack(StridedRows source) { return pack(source, 1, take_padded()); }

  Matrix transpose(Matrix packed) {
    const Matrix turned = take_wide(width);
    cpu::transpose(packed.data, packed.stride, padded_length, width, turned.data, turned.stride);
    return turned;
  }

  const int64_t length;
  const int64_t width;
  const int64_t padded_length;
  const int64_t padded_width;

 private:
  static constexpr int64_t kSkew = 16;  // keeps rows of a power-of-two length out of one cache set

  int64_t query_head(int64_t member) const { return kv_head_ * shape_.group + member; }
  StridedRows columns(const Tensor& tensor, int64_t head) const {
    return rows_in(tensor).from(first_row_, head * width);
  }
  int64_t wide_stride() const { return padded_length + kSkew; }
  Matrix take(int64_t rows, int64_t stride) { return {std::exchange(free_, free_ + rows * stride), stride}; }

  int64_t first_row_;
  int64_t kv_head_;
  AttentionShape shape_;
  float* free_;
};

// Sets a query's scores to minus infinity, but for the `visible` ones. `end` is a whole number of blocks.
HWY_INLINE void hide_others(Range visible, int64_t end, float* scores) {
  const Wide d;
  const auto hidden = hn::Set(d, -INFINITY);
  std::fill(scores, scores + visible.begin, -INFINITY);
  const auto first_hidden = hn::Set(d, static_cast<float>(visible.end - (end - kBlock)));
  for (int64_t i = 0; i < kBlock; i += lanes()) {
    float* const at = scores + end - kBlock + i;
    hn::Store(hn::IfThenElse(hn::Lt(hn::Iota(d, i), first_hidden), hn::Load(d, at), hidden), d, at);
  }
}

HWY_FLATTEN void attend(Tensor qkv, AttentionShape shape, Range sequence, int64_t kv_head, Tensor out,
                        Tensor log_sum_exp) {
  Head head(out, shape, sequence, kv_head);
  const Matrix queries = head.take_padded();
  const Matrix keys_turned = head.transpose(head.pack(head.keys(qkv)));
  const Matrix values = head.pack(head.values(qkv));
  const Matrix scores = head.take_wide(kBlock);
  const Matrix mixed = head.take_narrow(kBlock);
  for (int64_t member = 0; member < shape.group; ++member) {
    const StridedRows outputs = head.of_query(out, member);
    head.pack(head.of_query(qkv, member), shape.scale, queries);
    for (int64_t top = 0; top < head.length; top += kBlock) {
      const Range seen = head.keys_for(top);
      const int64_t rows = std::min(kBlock, head.length - top);
      multiply<false>(queries.from_row(top), keys_turned.from_col(seen.begin), scores, kBlock, seen.size(),
                      head.width);
      // In separate loops the rows' work overlaps, where one loop would wait for each row's largest.
      std::array<float, kBlock> most;
      std::array<float, kBlock> sums;
      for (int64_t r = 0; r < rows; ++r) {
        hide_others(head.visible(top + r, seen), seen.size(), scores[r]);
        most[r] = largest_of(scores[r], seen.size());
      }
      for (int64_t r = 0; r < rows; ++r) {
        head.prefetch_row(outputs, top + r);
        sums[r] = exponentiate_into(scores[r], most[r], seen.size(), scores[r]);
      }
      for (int64_t r = 0; r < rows; ++r)
        head.statistic(log_sum_exp, member, top + r) = most[r] + std::log(sums[r]);
      multiply<false>(scores, values.from_row(seen.begin), mixed, kBlock, head.padded_width, seen.size());
      for (int64_t r = 0; r < rows; ++r) copy_scaled(mixed[r], 1 / sums[r], head.width, outputs[top + r]);
    }
  }
}

// Turns one query's scores into weights, and the weights' gradients into the scores'.
HWY_INLINE void softmax_backward(float log_sum_exp, float mean, int64_t count, float* weights,
                                 float* gradients) {
  const Wide d;
  for (int64_t i = 0; i < count; i += lanes()) {
    const auto weight = exp_or_zero(d, hn::Sub(hn::Load(d, weights + i), hn::Set(d, log_sum_exp)));
    hn::Store(weight, d, weights + i);
    hn::Store(hn::Mul(weight, hn::Sub(hn::Load(d, gradients + i), hn::Set(d, mean))), d, gradients + i);
  }
}

HWY_FLATTEN void attend_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                 AttentionShape shape, Range sequence, int64_t kv_head, Tensor d_qkv) {
  Head head(out, shape, sequence, kv_head);
  const Matrix queries = head.take_padded();
  const Matrix keys = head.pack(head.keys(qkv));
  const Matrix keys_turned = head.transpose(keys);
  const Matrix values_turned = head.transpose(head.pack(head.values(qkv)));
  const Matrix d_mixed = head.take_padded();
  const Matrix d_keys = head.take_zeros();
  const Matrix d_values = head.take_zeros();
  const Matrix weights = head.take_wide(kBlock);
  const Matrix d_scores = head.take_wide(kBlock);
  const Matrix d_queries = head.take_narrow(kBlock);
  for (int64_t member = 0; member < shape.group; ++member) {
    head.pack(head.of_query(qkv, member), shape.scale, queries);
    const StridedRows outputs = head.of_query(out, member);
    head.pack(head.of_query(d_out, member), 1, d_mixed);
    for (int64_t top = 0; top < head.length; top += kBlock) {
      const Range seen = head.keys_for(top);
      const int64_t count = seen.size();
      const int64_t rows = std::min(kBlock, head.length - top);
      multiply<false>(queries.from_row(top), keys_turned.from_col(seen.begin), weights, kBlock, count,
                      head.width);
      multiply<false>(d_mixed.from_row(top), values_turned.from_col(seen.begin), d_scores, kBlock, count,
                      head.width);
      for (int64_t r = 0; r < rows; ++r) {
        head.prefetch_row(outputs, top + r);
        hide_others(head.visible(top + r, seen), count, weights[r]);
      }
      std::array<float, kBlock> means;
      for (int64_t r = 0; r < rows; ++r) means[r] = dot(d_mixed[top + r], outputs[top + r], head.width);
      for (int64_t r = 0; r < rows; ++r) {
        head.prefetch_row(head.of_query(d_qkv, member), top + r);
        if (member + 1 == shape.group) {
          head.prefetch_row(head.keys(d_qkv), top + r);
          head.prefetch_row(head.values(d_qkv), top + r);
        }
        softmax_backward(head.statistic(log_sum_exp, member, top + r), means[r], count, weights[r],
                         d_scores[r]);
      }
      multiply<true>(weights, d_mixed.from_row(top), d_values.from_row(seen.begin), count, head.padded_width,
                     rows);
      multiply<true>(d_scores, queries.from_row(top), d_keys.from_row(seen.begin), count, head.padded_width,
                     rows);
      multiply<false>(d_scores, keys.from_row(seen.begin), d_queries, kBlock, head.padded_width, count);
      for (int64_t r = 0; r < rows; ++r)
        copy_scaled(d_queries[r], shape.scale, head.width, head.of_query(d_qkv, member)[top + r]);
    }
  }
  for (int64_t t = 0; t < head.length; ++t) {
    copy_scaled(d_keys[t], 1, head.width, head.keys(d_qkv)[t]);
    copy_scaled(d_values[t], 1, head.width, head.values(d_qkv)[t]);
  }
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord {
namespace cpu {

HWY_EXPORT(attend);
HWY_EXPORT(attend_backward);

template <typename Task>
void for_each_head(const Tensor& out, AttentionShape shape, Task task) {
  std::vector<Range> sequences;
  for (int64_t begin = 0; begin < out.rows; begin = sequences.back().end) {
    const int64_t length =
        shape.packed_lengths.empty() ? shape.sequence_length : shape.packed_lengths[sequences.size()];
    sequences.push_back({begin, begin + length});
  }
  TL_ASSERT(sequences.back().end == out.rows && out.cols % shape.heads == 0);
  for_each_index(std::ssize(sequences) * shape.kv_heads(),
                 [&](int64_t index) { task(sequences[index / shape.kv_heads()], index % shape.kv_heads()); });
}

}  // namespace cpu

void CpuModelKernels::attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) {
  using namespace cpu;
  for_each_head(out, shape, [&](Range sequence, int64_t kv_head) {
    HWY_DYNAMIC_DISPATCH(attend)(qkv, shape, sequence, kv_head, out, log_sum_exp);
  });
}

void CpuModelKernels::attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                         AttentionShape shape, Tensor d_qkv) {
  using namespace cpu;
  for_each_head(out, shape, [&](Range sequence, int64_t kv_head) {
    HWY_DYNAMIC_DISPATCH(attend_backward)(qkv, out, log_sum_exp, d_out, shape, sequence, kv_head, d_qkv);
  });
}

}  // namespace tlcoord
#endif
