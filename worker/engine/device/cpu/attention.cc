// Causal attention, a block of queries at a time. Only one block's scores exist at once, and the backward
// pass recomputes them from the saved log-sum-exp. The products are too small for oneDNN's call overhead.

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "worker/engine/device/cpu/cpu_device.h"
#include "worker/engine/device/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

constexpr int64_t kBlock = 32;  // queries; a multiple of two vectors on every target

// Rows of floats that lie `stride` apart.
struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t index) const { return data + index * stride; }
  Matrix from_row(int64_t index) const { return {data + index * stride, stride}; }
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
      const auto store = [&](int64_t r, auto left, auto right) HWY_ATTR {
        hn::Store(left, d, c[i + r] + j);
        hn::Store(right, d, c[i + r] + j + half);
      };
      store(0, left0, right0);
      store(1, left1, right1);
      store(2, left2, right2);
      store(3, left3, right3);
    }
  }
}

// One head of one sequence, and this thread's scratch for it. Packed matrices are padded with zeros to
// whole blocks and vectors, so that the products have no edge cases.
class Head {
 public:
  Head(const Tensor& out, AttentionShape shape, int64_t index)
      : length(shape.sequence_length),
        width(out.cols / shape.heads),
        padded_length(round_up(length, kBlock)),
        padded_width(round_up(width, 2 * lanes())),
        first_row_(index / shape.heads * length),
        head_(index % shape.heads),
        heads_(shape.heads) {
    thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), (8 * padded_width + 3 * kBlock) * wide_stride() + kSkew));
    free_ = scratch.data() + (-reinterpret_cast<uintptr_t>(scratch.data()) % 64) / sizeof(float);
  }

  // This head's columns of `tensor`; in qkv, part 0, 1 or 2.
  Matrix in(const Tensor& tensor, int64_t part = 0) const {
    return {row(tensor, first_row_) + (part * heads_ + head_) * width, tensor.cols};
  }
  float& statistic(const Tensor& tensor, int64_t t) const { return row(tensor, first_row_ + t)[head_]; }

  Matrix take_narrow(int64_t rows) { return take(rows, padded_width); }
  Matrix take_wide(int64_t rows) { return take(rows, wide_stride()); }

  Matrix take_zeros() {
    const Matrix zeros = take_narrow(padded_length);
    std::fill_n(zeros.data, padded_length * padded_width, 0.0F);
    return zeros;
  }

  Matrix pack(Matrix source, float factor = 1) {
    const bool is_padded = length < padded_length || width < padded_width;
    const Matrix packed = is_padded ? take_zeros() : take_narrow(padded_length);
    for (int64_t t = 0; t < length; ++t) copy_scaled(source[t], factor, width, packed[t]);
    return packed;
  }

  Matrix transpose(Matrix packed) {
    const Matrix turned = take_wide(width);
    for (int64_t top = 0; top < padded_length; top += kSkew) {
      for (int64_t c = 0; c < width; ++c) {
        for (int64_t t = top; t < top + kSkew; ++t) turned[c][t] = packed[t][c];
      }
    }
    return turned;
  }

  const int64_t length;
  const int64_t width;
  const int64_t padded_length;
  const int64_t padded_width;

 private:
  static constexpr int64_t kSkew = 16;  // keeps rows of a power-of-two length out of one cache set

  int64_t wide_stride() const { return padded_length + kSkew; }
  Matrix take(int64_t rows, int64_t stride) { return {std::exchange(free_, free_ + rows * stride), stride}; }

  int64_t first_row_;
  int64_t head_;
  int64_t heads_;
  float* free_;
};

// Turns a query's first `visible` scores into exp(score - shift), and the rest up to `end` into zeros.
HWY_INLINE float exponentiate_visible(float shift, int64_t visible, int64_t end, float* scores) {
  std::fill(scores + visible, scores + end, -INFINITY);
  return exponentiate_in_place(shift, end, scores);
}

void attend(Tensor qkv, AttentionShape shape, int64_t index, Tensor out, Tensor log_sum_exp) {
  Head head(out, shape, index);
  const Matrix queries = head.pack(head.in(qkv, 0), shape.scale);
  const Matrix keys_turned = head.transpose(head.pack(head.in(qkv, 1)));
  const Matrix values = head.pack(head.in(qkv, 2));
  const Matrix scores = head.take_wide(kBlock);
  const Matrix mixed = head.take_narrow(kBlock);
  for (int64_t top = 0; top < head.length; top += kBlock) {
    const int64_t end = top + kBlock;
    const int64_t rows = std::min(kBlock, head.length - top);
    multiply<false>(queries.from_row(top), keys_turned, scores, kBlock, end, head.width);
    std::array<float, kBlock> sums;
    for (int64_t r = 0; r < rows; ++r) {
      const float most = largest_of(scores[r], top + r + 1);
      sums[r] = exponentiate_visible(most, top + r + 1, end, scores[r]);
      head.statistic(log_sum_exp, top + r) = most + std::log(sums[r]);
    }
    multiply<false>(scores, values, mixed, kBlock, head.padded_width, end);
    for (int64_t r = 0; r < rows; ++r) copy_scaled(mixed[r], 1 / sums[r], head.width, head.in(out)[top + r]);
  }
}

void attend_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out, AttentionShape shape,
                     int64_t index, Tensor d_qkv) {
  Head head(out, shape, index);
  const Matrix queries = head.pack(head.in(qkv, 0), shape.scale);
  const Matrix keys = head.pack(head.in(qkv, 1));
  const Matrix keys_turned = head.transpose(keys);
  const Matrix values_turned = head.transpose(head.pack(head.in(qkv, 2)));
  const Matrix d_mixed = head.pack(head.in(d_out));
  const Matrix d_keys = head.take_zeros();
  const Matrix d_values = head.take_zeros();
  const Matrix weights = head.take_wide(kBlock);
  const Matrix d_scores = head.take_wide(kBlock);
  const Matrix d_queries = head.take_narrow(kBlock);
  for (int64_t top = 0; top < head.length; top += kBlock) {
    const int64_t end = top + kBlock;
    const int64_t rows = std::min(kBlock, head.length - top);
    multiply<false>(queries.from_row(top), keys_turned, weights, kBlock, end, head.width);
    multiply<false>(d_mixed.from_row(top), values_turned, d_scores, kBlock, end, head.width);
    for (int64_t r = 0; r < rows; ++r) {
      exponentiate_visible(head.statistic(log_sum_exp, top + r), top + r + 1, end, weights[r]);
      const float mean = dot(d_mixed[top + r], head.in(out)[top + r], head.width);
      for_each_vector(end, [weight = weights[r], d_score = d_scores[r], mean](auto d, int64_t i) HWY_ATTR {
        hn::Store(hn::Mul(hn::Load(d, weight + i), hn::Sub(hn::Load(d, d_score + i), hn::Set(d, mean))), d,
                  d_score + i);
      });
    }
    multiply<true>(weights, d_mixed.from_row(top), d_values, end, head.padded_width, rows);
    multiply<true>(d_scores, queries.from_row(top), d_keys, end, head.padded_width, rows);
    multiply<false>(d_scores, keys, d_queries, kBlock, head.padded_width, end);
    for (int64_t r = 0; r < rows; ++r)
      copy_scaled(d_queries[r], shape.scale, head.width, head.in(d_qkv, 0)[top + r]);
  }
  for (int64_t t = 0; t < head.length; ++t) {
    copy_scaled(d_keys[t], 1, head.width, head.in(d_qkv, 1)[t]);
    copy_scaled(d_values[t], 1, head.width, head.in(d_qkv, 2)[t]);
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
  TL_ASSERT(out.rows % shape.sequence_length == 0 && out.cols % shape.heads == 0);
  for_each_chunk(out.rows / shape.sequence_length * shape.heads, 1, [&](Range one) { task(one.begin); });
}

}  // namespace cpu

void CpuDevice::attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) {
  using namespace cpu;
  for_each_head(out, shape, [&](int64_t index) {
    HWY_DYNAMIC_DISPATCH(attend)(qkv, shape, index, out, log_sum_exp);
  });
}

void CpuDevice::attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                   AttentionShape shape, Tensor d_qkv) {
  using namespace cpu;
  for_each_head(out, shape, [&](int64_t index) {
    HWY_DYNAMIC_DISPATCH(attend_backward)(qkv, out, log_sum_exp, d_out, shape, index, d_qkv);
  });
}

}  // namespace tlcoord
#endif
