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

float dot_product(const float* a, const float* b, int64_t n) { return dot(a, b, n); }

void weighted_sum(const float* const* rows, const float* factors, int64_t count, const float* addend,
                  int64_t n, float* out) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    auto sum = hn::Zero(d);
    for (int64_t j = 0; j < count; ++j)
      sum = hn::MulAdd(hn::Set(d, factors[j]), hn::LoadU(d, rows[j] + i), sum);
    hn::StoreU(addend != nullptr ? hn::Add(sum, hn::LoadU(d, addend + i)) : sum, d, out + i);
  });
}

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

// The derivative of GELU at x, where `gate` is gelu_gate(x).
template <typename D, typename V>
HWY_INLINE V gelu_slope(D d, V x, V gate) {
  const V inner_slope =
      hn::MulAdd(hn::Mul(x, x), hn::Set(d, 3 * kGeluScale * kGeluCubic), hn::Set(d, kGeluScale));
  return hn::MulAdd(hn::Mul(x, inner_slope), hn::NegMulAdd(gate, gate, gate), gate);
}

void gelu_backward(const float* x, int64_t n, float* dy_then_dx) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, x + i);
    const auto slope = gelu_slope(d, value, gelu_gate(d, value));
    hn::StoreU(hn::Mul(slope, hn::LoadU(d, dy_then_dx + i)), d, dy_then_dx + i);
  });
}

// Both functions are x times a factor between 0 and 1. This is the factor.
template <typename D, typename V>
HWY_INLINE V openness(Nonlinearity function, D d, V x) {
  return function == Nonlinearity::kGelu ? gelu_gate(d, x) : falling_logistic(d, hn::Neg(x));
}

void glu(Nonlinearity function, const float* x, int64_t n, float* y) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto gate = hn::LoadU(d, x + n + i);
    hn::StoreU(hn::Mul(hn::Mul(gate, openness(function, d, gate)), hn::LoadU(d, x + i)), d, y + i);
  });
}

void glu_backward(Nonlinearity function, const float* x, const float* dy, int64_t n, float* dx) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto gate = hn::LoadU(d, x + n + i);
    const auto open = openness(function, d, gate);
    const auto slope = function == Nonlinearity::kGelu
                           ? gelu_slope(d, gate, open)
                           : hn::MulAdd(gate, hn::NegMulAdd(open, open, open), open);
    const auto from_above = hn::LoadU(d, dy + i);
    hn::StoreU(hn::Mul(from_above, hn::Mul(gate, open)), d, dx + i);
    hn::StoreU(hn::Mul(from_above, hn::Mul(hn::LoadU(d, x + i), slope)), d, dx + n + i);
  });
}

void rope(const float* cos_sin, int64_t pairs, bool backward, int64_t heads, int64_t head_dim, float* x) {
  for (float* head = x; head < x + heads * head_dim; head += head_dim) {
    for_each_vector(pairs, [=](auto d, int64_t i) HWY_ATTR {
      const auto cosine = hn::LoadU(d, cos_sin + i);
      const auto sine = hn::Mul(hn::LoadU(d, cos_sin + pairs + i), hn::Set(d, backward ? -1.0F : 1.0F));
      const auto first = hn::LoadU(d, head + i);
      const auto second = hn::LoadU(d, head + pairs + i);
      hn::StoreU(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), d, head + i);
      hn::StoreU(hn::MulAdd(first, sine, hn::Mul(second, cosine)), d, head + pairs + i);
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
HWY_EXPORT(dot_product);
HWY_EXPORT(weighted_sum);
HWY_EXPORT(exponentiate);
HWY_EXPORT(add_rows);
HWY_EXPORT(normalize);
HWY_EXPORT(normalize_backward);
HWY_EXPORT(add_gain_gradient);
HWY_EXPORT(gelu);
HWY_EXPORT(gelu_backward);
HWY_EXPORT(glu);
HWY_EXPORT(glu_backward);
HWY_EXPORT(rope);
HWY_EXPORT(adamw);

void add(const float* a, const float* b, int64_t n, float* out) { HWY_DYNAMIC_DISPATCH(add)(a, b, n, out); }
// One body for every SIMD target: without FMA, the result is the same on all.
void add_scaled(const float* x, float factor, int64_t n, float* sums) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) sums[i] += factor * x[i];
}
void scale(float factor, int64_t n, float* x) { HWY_DYNAMIC_DISPATCH(scale)(factor, n, x); }
float largest(const float* x, int64_t n) { return HWY_DYNAMIC_DISPATCH(largest)(x, n); }
float dot_product(const float* a, const float* b, int64_t n) {
  return HWY_DYNAMIC_DISPATCH(dot_product)(a, b, n);
}
void weighted_sum(const float* const* rows, const float* factors, int64_t count, const float* addend,
                  int64_t n, float* out) {
  HWY_DYNAMIC_DISPATCH(weighted_sum)(rows, factors, count, addend, n, out);
}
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
void glu(Nonlinearity function, const float* x, int64_t n, float* y) {
  HWY_DYNAMIC_DISPATCH(glu)(function, x, n, y);
}
void glu_backward(Nonlinearity function, const float* x, const float* dy, int64_t n, float* dx) {
  HWY_DYNAMIC_DISPATCH(glu_backward)(function, x, dy, n, dx);
}
void rope(const float* cos_sin, int64_t pairs, bool backward, int64_t heads, int64_t head_dim, float* x) {
  HWY_DYNAMIC_DISPATCH(rope)(cos_sin, pairs, backward, heads, head_dim, x);
}
void adamw(const AdamWFactors& factors, float gradient_scale, int64_t n, float* weight, float* gradient,
           float* first, float* second) {
  HWY_DYNAMIC_DISPATCH(adamw)(factors, gradient_scale, n, weight, gradient, first, second);
}

}  // namespace tlcoord::cpu
#endif
