#include "worker/engine/device/cpu/row_kernels.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/row_kernels.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

constexpr float kGeluScale = 1.5957691216057308F;  // 2 × sqrt(2 / pi)
constexpr float kGeluCubic = 0.044715F;
// Long sums go in groups: fewer stores, and less rounding.
constexpr int64_t kRowsPerGroup = 16;
constexpr int64_t kElementsPerGroup = 2048;

void add(const float* a, const float* b, int64_t n, float* out) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Add(hn::LoadU(d, a + i), hn::LoadU(d, b + i)), d, out + i);
  });
}

void scale(float factor, int64_t n, float* x) { copy_scaled(x, factor, n, x); }

float largest(const float* x, int64_t n) { return largest_of(x, n); }

float sum_of_squares(const float* x, int64_t n) { return dot(x, x, n); }

float exponentiate(float shift, int64_t n, float* x) {
  double sum = 0;
  for (int64_t i = 0; i < n; i += kElementsPerGroup)
    sum += exponentiate_in_place(shift, std::min(kElementsPerGroup, n - i), x + i);
  return static_cast<float>(sum);
}

// out[i] += the sum over rows of term(tag, row, i)
template <typename Term>
HWY_INLINE void add_over_rows(int64_t rows, int64_t n, float* out, Term term) {
  for (int64_t top = 0; top < rows; top += kRowsPerGroup) {
    const int64_t bottom = std::min(rows, top + kRowsPerGroup);
    for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (int64_t row = top; row < bottom; ++row) sum = hn::Add(sum, term(d, row, i));
      hn::StoreU(hn::Add(sum, hn::LoadU(d, out + i)), d, out + i);
    });
  }
}

void add_rows(const float* x, int64_t rows, int64_t stride, int64_t n, float* out) {
  add_over_rows(rows, n, out,
                [=](auto d, int64_t row, int64_t i) HWY_ATTR { return hn::LoadU(d, x + row * stride + i); });
}

template <typename D>
HWY_INLINE auto load_normalized(D d, const float* x, NormStats stats) {
  return hn::Mul(hn::Sub(hn::LoadU(d, x), hn::Set(d, stats.mean)), hn::Set(d, stats.inverse_deviation));
}

NormStats normalize(const float* x, const float* gain, const float* bias, float epsilon, int64_t n,
                    float* y) {
  const auto count = static_cast<float>(n);
  const float mean =
      bias == nullptr ? 0
                      : sum_over(n, [=](auto d, int64_t i) HWY_ATTR { return hn::LoadU(d, x + i); }) / count;
  const float squares = sum_over(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto centred = hn::Sub(hn::LoadU(d, x + i), hn::Set(d, mean));
    return hn::Mul(centred, centred);
  });
  const NormStats stats{mean, 1 / std::sqrt(squares / count + epsilon)};
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto shift = bias == nullptr ? hn::Zero(d) : hn::LoadU(d, bias + i);
    hn::StoreU(hn::MulAdd(load_normalized(d, x + i, stats), hn::LoadU(d, gain + i), shift), d, y + i);
  });
  return stats;
}

void normalize_backward(const float* dy, const float* x, const float* gain, NormStats stats, bool is_centred,
                        bool accumulate, int64_t n, float* dx) {
  const auto count = static_cast<float>(n);
  const auto gained = [=](auto d, int64_t i)
                          HWY_ATTR { return hn::Mul(hn::LoadU(d, dy + i), hn::LoadU(d, gain + i)); };
  const float mean = is_centred ? sum_over(n, gained) / count : 0;
  const float slope =
      sum_over(n, [=](auto d, int64_t i)
                      HWY_ATTR { return hn::Mul(gained(d, i), load_normalized(d, x + i, stats)); }) /
      count;
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto centred = hn::NegMulAdd(load_normalized(d, x + i, stats), hn::Set(d, slope),
                                       hn::Sub(gained(d, i), hn::Set(d, mean)));
    const auto before = accumulate ? hn::LoadU(d, dx + i) : hn::Zero(d);
    hn::StoreU(hn::MulAdd(centred, hn::Set(d, stats.inverse_deviation), before), d, dx + i);
  });
}

void add_gain_gradient(const float* dy, const float* x, const NormStats* stats, int64_t rows, int64_t stride,
                       int64_t n, float* d_gain) {
  add_over_rows(rows, n, d_gain, [=](auto d, int64_t row, int64_t i) HWY_ATTR {
    return hn::Mul(hn::LoadU(d, dy + row * stride + i), load_normalized(d, x + row * stride + i, stats[row]));
  });
}

// 1 / (1 + exp(exponent))
template <typename D, typename V>
HWY_INLINE V falling_logistic(D d, V exponent) {
  const V limit = hn::Set(d, 40.0F);
  const V one = hn::Set(d, 1.0F);
  return hn::Div(one, hn::Add(one, bounded_exp(d, hn::Max(hn::Min(exponent, limit), hn::Neg(limit)))));
}

// (1 + tanh(u)) / 2 is the logistic function of 2u, which takes one exponential.
template <typename D, typename V>
HWY_INLINE V gelu_gate(D d, V x) {
  return falling_logistic(d, hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(d, -kGeluScale * kGeluCubic),
                                                   hn::Set(d, -kGeluScale))));
}

void gelu(const float* x, int64_t n, float* y) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, x + i);
    hn::StoreU(hn::Mul(value, gelu_gate(d, value)), d, y + i);
  });
}

void gelu_backward(const float* x, int64_t n, float* dy_then_dx) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, x + i);
    const auto gate = gelu_gate(d, value);
    const auto inner_slope =
        hn::MulAdd(hn::Mul(value, value), hn::Set(d, 3 * kGeluScale * kGeluCubic), hn::Set(d, kGeluScale));
    const auto slope = hn::MulAdd(hn::Mul(value, inner_slope), hn::NegMulAdd(gate, gate, gate), gate);
    hn::StoreU(hn::Mul(slope, hn::LoadU(d, dy_then_dx + i)), d, dy_then_dx + i);
  });
}

void swiglu(const float* x, int64_t n, float* y) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto gate = hn::LoadU(d, x + n + i);
    hn::StoreU(hn::Mul(hn::Mul(gate, falling_logistic(d, hn::Neg(gate))), hn::LoadU(d, x + i)), d, y + i);
  });
}

void swiglu_backward(const float* x, const float* dy, int64_t n, float* dx) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto gate = hn::LoadU(d, x + n + i);
    const auto open = falling_logistic(d, hn::Neg(gate));
    const auto slope = hn::MulAdd(gate, hn::NegMulAdd(open, open, open), open);
    const auto from_above = hn::LoadU(d, dy + i);
    hn::StoreU(hn::Mul(from_above, hn::Mul(gate, open)), d, dx + i);
    hn::StoreU(hn::Mul(from_above, hn::Mul(hn::LoadU(d, x + i), slope)), d, dx + n + i);
  });
}

void rotate(const float* angles, bool backward, int64_t heads, int64_t width, float* x) {
  const int64_t half = width / 2;
  for (float* head = x; head < x + heads * width; head += width) {
    for_each_vector(half, [=](auto d, int64_t i) HWY_ATTR {
      const auto cosine = hn::LoadU(d, angles + i);
      const auto sine = hn::Mul(hn::LoadU(d, angles + half + i), hn::Set(d, backward ? -1.0F : 1.0F));
      const auto first = hn::LoadU(d, head + i);
      const auto second = hn::LoadU(d, head + half + i);
      hn::StoreU(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), d, head + i);
      hn::StoreU(hn::MulAdd(first, sine, hn::Mul(second, cosine)), d, head + half + i);
    });
  }
}

void adamw(const AdamWFactors& factors, float gradient_scale, int64_t n, float* weight, float* gradient,
           float* first, float* second) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto g = hn::Mul(hn::LoadU(d, gradient + i), hn::Set(d, gradient_scale));
    auto m = hn::LoadU(d, first + i);
    m = hn::MulAdd(hn::Sub(g, m), hn::Set(d, factors.one_minus_beta1), m);
    const auto v = hn::MulAdd(hn::Mul(g, hn::Set(d, factors.one_minus_beta2)), g,
                              hn::Mul(hn::LoadU(d, second + i), hn::Set(d, factors.beta2)));
    const auto denominator =
        hn::MulAdd(hn::Sqrt(v), hn::Set(d, factors.inverse_root_correction2), hn::Set(d, factors.eps));
    const auto decayed = hn::Mul(hn::LoadU(d, weight + i), hn::Set(d, factors.decay));
    hn::StoreU(hn::NegMulAdd(hn::Div(m, denominator), hn::Set(d, factors.step_size), decayed), d, weight + i);
    hn::StoreU(m, d, first + i);
    hn::StoreU(v, d, second + i);
    hn::StoreU(hn::Zero(d), d, gradient + i);
  });
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord::cpu {

HWY_EXPORT(add);
HWY_EXPORT(scale);
HWY_EXPORT(largest);
HWY_EXPORT(sum_of_squares);
HWY_EXPORT(exponentiate);
HWY_EXPORT(add_rows);
HWY_EXPORT(normalize);
HWY_EXPORT(normalize_backward);
HWY_EXPORT(add_gain_gradient);
HWY_EXPORT(gelu);
HWY_EXPORT(gelu_backward);
HWY_EXPORT(swiglu);
HWY_EXPORT(swiglu_backward);
HWY_EXPORT(rotate);
HWY_EXPORT(adamw);

void add(const float* a, const float* b, int64_t n, float* out) { HWY_DYNAMIC_DISPATCH(add)(a, b, n, out); }
void scale(float factor, int64_t n, float* x) { HWY_DYNAMIC_DISPATCH(scale)(factor, n, x); }
float largest(const float* x, int64_t n) { return HWY_DYNAMIC_DISPATCH(largest)(x, n); }
float sum_of_squares(const float* x, int64_t n) { return HWY_DYNAMIC_DISPATCH(sum_of_squares)(x, n); }
float exponentiate(float shift, int64_t n, float* x) {
  return HWY_DYNAMIC_DISPATCH(exponentiate)(shift, n, x);
}
void add_rows(const float* x, int64_t rows, int64_t stride, int64_t n, float* out) {
  HWY_DYNAMIC_DISPATCH(add_rows)(x, rows, stride, n, out);
}
NormStats normalize(const float* x, const float* gain, const float* bias, float epsilon, int64_t n,
                    float* y) {
  return HWY_DYNAMIC_DISPATCH(normalize)(x, gain, bias, epsilon, n, y);
}
void normalize_backward(const float* dy, const float* x, const float* gain, NormStats stats, bool is_centred,
                        bool accumulate, int64_t n, float* dx) {
  HWY_DYNAMIC_DISPATCH(normalize_backward)(dy, x, gain, stats, is_centred, accumulate, n, dx);
}
void add_gain_gradient(const float* dy, const float* x, const NormStats* stats, int64_t rows, int64_t stride,
                       int64_t n, float* d_gain) {
  HWY_DYNAMIC_DISPATCH(add_gain_gradient)(dy, x, stats, rows, stride, n, d_gain);
}
void gelu(const float* x, int64_t n, float* y) { HWY_DYNAMIC_DISPATCH(gelu)(x, n, y); }
void gelu_backward(const float* x, int64_t n, float* dy_then_dx) {
  HWY_DYNAMIC_DISPATCH(gelu_backward)(x, n, dy_then_dx);
}
void swiglu(const float* x, int64_t n, float* y) { HWY_DYNAMIC_DISPATCH(swiglu)(x, n, y); }
void swiglu_backward(const float* x, const float* dy, int64_t n, float* dx) {
  HWY_DYNAMIC_DISPATCH(swiglu_backward)(x, dy, n, dx);
}
void rotate(const float* angles, bool backward, int64_t heads, int64_t width, float* x) {
  HWY_DYNAMIC_DISPATCH(rotate)(angles, backward, heads, width, x);
}
void adamw(const AdamWFactors& factors, float gradient_scale, int64_t n, float* weight, float* gradient,
           float* first, float* second) {
  HWY_DYNAMIC_DISPATCH(adamw)(factors, gradient_scale, n, weight, gradient, first, second);
}

}  // namespace tlcoord::cpu
#endif
