#include "worker/engine/device/cpu/row_kernels.h"

#include <algorithm>
#include <array>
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

void scale(Elements x, float factor, int64_t n, Elements out) { copy_scaled(x, factor, n, out); }

void add_scaled(Elements x, float factor, int64_t n, Elements sums) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    store(hn::MulAdd(hn::Set(d, factor), load(d, x, i), load(d, sums, i)), d, sums, i);
  });
}

void multiply(Elements factors, int64_t n, Elements x) {
  for_each_vector(
      n, [=](auto d, int64_t i) HWY_ATTR { store(hn::Mul(load(d, factors, i), load(d, x, i)), d, x, i); });
}

float largest(Elements x, int64_t n) { return largest_of(x, n); }

float dot_product(Elements a, Elements b, int64_t n) { return dot(a, b, n); }

void weighted_sum(const Elements* rows, const float* factors, int64_t count, Elements addend, int64_t n,
                  Elements out) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    auto sum = hn::Zero(d);
    for (int64_t j = 0; j < count; ++j) sum = hn::MulAdd(hn::Set(d, factors[j]), load(d, rows[j], i), sum);
    store(addend ? hn::Add(sum, load(d, addend, i)) : sum, d, out, i);
  });
}

float exponentiate(Elements x, float shift, int64_t n, float* out) {
  double sum = 0;
  for (int64_t i = 0; i < n; i += kElementsPerGroup)
    sum += exponentiate_into(x + i, shift, std::min(kElementsPerGroup, n - i), out + i);
  return static_cast<float>(sum);
}

// sums[at] += term, unless `sums` is null
template <typename D, typename V>
HWY_INLINE void add_to(D d, V term, float* sums, int64_t at) {
  if (sums != nullptr) hn::StoreU(hn::Add(term, hn::LoadU(d, sums + at)), d, sums + at);
}

void add_rows(Elements x, int64_t rows, int64_t stride, int64_t n, float* out) {
  for (int64_t top = 0; top < rows; top += kRowsPerGroup) {
    const int64_t bottom = std::min(rows, top + kRowsPerGroup);
    for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (int64_t row = top; row < bottom; ++row) sum = hn::Add(sum, load(d, x, row * stride + i));
      add_to(d, sum, out, i);
    });
  }
}

template <typename D>
HWY_INLINE auto load_normalized(D d, Elements x, int64_t at, NormStats stats) {
  return hn::Mul(hn::Sub(load(d, x, at), hn::Set(d, stats.mean)), hn::Set(d, stats.inverse_deviation));
}

// Each loop over a row waits for the sum of the loop before. So the rows take each loop in turn, and overlap.
void normalize(const NormRows& norm, const float* bias, float epsilon, StridedRows y) {
  const int64_t n = norm.width;
  const auto count = static_cast<float>(n);
  for (int64_t t = 0; t < norm.rows; ++t) {
    const auto term = [x = norm.x[t]](auto d, int64_t i) HWY_ATTR { return load(d, x, i); };
    norm.stats[t].mean = norm.is_centred ? sum_over(n, term) / count : 0;
  }
  for (int64_t t = 0; t < norm.rows; ++t) {
    const float squares = sum_over(n, [x = norm.x[t], mean = norm.stats[t].mean](auto d, int64_t i) HWY_ATTR {
      const auto centred = hn::Sub(load(d, x, i), hn::Set(d, mean));
      return hn::Mul(centred, centred);
    });
    norm.stats[t].inverse_deviation = 1 / std::sqrt(squares / count + epsilon);
  }
  for (int64_t t = 0; t < norm.rows; ++t) {
    for_each_vector(n, [bias, gain = norm.gain, x = norm.x[t], out = y[t], stats = norm.stats[t]](
                           auto d, int64_t i) HWY_ATTR {
      const auto shift = bias == nullptr ? hn::Zero(d) : hn::LoadU(d, bias + i);
      store(hn::MulAdd(load_normalized(d, x, i, stats), hn::LoadU(d, gain + i), shift), d, out, i);
    });
  }
}

void normalize_backward(const NormRows& norm, StridedRows dy, bool accumulate, StridedRows dx,
                        NormGradients sums) {
  const int64_t n = norm.width;
  const auto count = static_cast<float>(n);
  const float* gain = norm.gain;
  for (int64_t t = 0; t < norm.rows; ++t) {
    const Elements x = norm.x[t];
    const Elements from_above = dy[t];
    const Elements out = dx[t];
    const NormStats stats = norm.stats[t];
    const auto gained = [=](auto d, int64_t i)
                            HWY_ATTR { return hn::Mul(load(d, from_above, i), hn::LoadU(d, gain + i)); };
    const float mean = norm.is_centred ? sum_over(n, gained) / count : 0;
    const float slope =
        sum_over(n, [=](auto d, int64_t i)
                        HWY_ATTR { return hn::Mul(gained(d, i), load_normalized(d, x, i, stats)); }) /
        count;
    for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
      const auto d_output = load(d, from_above, i);
      const auto normalized = load_normalized(d, x, i, stats);
      const auto centred =
          hn::NegMulAdd(normalized, hn::Set(d, slope), hn::Sub(gained(d, i), hn::Set(d, mean)));
      const auto before = accumulate ? load(d, out, i) : hn::Zero(d);
      store(hn::MulAdd(centred, hn::Set(d, stats.inverse_deviation), before), d, out, i);
      add_to(d, hn::Mul(d_output, normalized), sums.gain, i);
      add_to(d, d_output, sums.bias, i);
    });
  }
}

// SiLU and GELU are both x times the logistic function of something: of x, or for GELU of twice the argument
// of its tanh. Calls use(tag, i, that factor) over [0, n). One loop would be too long a chain of dependent
// instructions for the processor to overlap its iterations, so three loops take turns on a block.
template <typename Use>
HWY_INLINE void for_each_gate(Nonlinearity function, Elements x, int64_t n, Use use) {
  constexpr int64_t kBlock = 256;
  std::array<float, kBlock> block;  // NOLINT(*-member-init)
  float* const values = block.data();
  for (int64_t begin = 0; begin < n; begin += kBlock) {
    const int64_t count = std::min(kBlock, n - begin);
    for_each_vector(count, [=](auto d, int64_t i) HWY_ATTR {
      const auto value = load(d, x, begin + i);
      const auto factor = function == Nonlinearity::kGelu
                              ? hn::MulAdd(hn::Mul(value, value), hn::Set(d, -kGeluScale * kGeluCubic),
                                           hn::Set(d, -kGeluScale))
                              : hn::Set(d, -1.0F);
      hn::StoreU(hn::Max(hn::Min(hn::Mul(value, factor), hn::Set(d, 40.0F)), hn::Set(d, -40.0F)), d,
                 values + i);
    });
    for_each_vector(count, [=](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(bounded_exp(d, hn::LoadU(d, values + i)), d, values + i);
    });
    for_each_vector(count, [=](auto d, int64_t i) HWY_ATTR {
      const auto one = hn::Set(d, 1.0F);
      use(d, begin + i, hn::Div(one, hn::Add(one, hn::LoadU(d, values + i))));
    });
  }
}

// The derivative of x × gate(x).
template <typename D, typename V>
HWY_INLINE V slope_at(Nonlinearity function, D d, V x, V gate) {
  const V inner_slope =
      function == Nonlinearity::kGelu
          ? hn::MulAdd(hn::Mul(x, x), hn::Set(d, 3 * kGeluScale * kGeluCubic), hn::Set(d, kGeluScale))
          : hn::Set(d, 1.0F);
  return hn::MulAdd(hn::Mul(x, inner_slope), hn::NegMulAdd(gate, gate, gate), gate);
}

void gelu(Elements x, int64_t n, Elements y) {
  for_each_gate(Nonlinearity::kGelu, x, n,
                [=](auto d, int64_t i, auto gate) HWY_ATTR { store(hn::Mul(load(d, x, i), gate), d, y, i); });
}

void gelu_backward(Elements x, int64_t n, Elements dy_then_dx, float* sums) {
  for_each_gate(Nonlinearity::kGelu, x, n, [=](auto d, int64_t i, auto gate) HWY_ATTR {
    const auto dx = hn::Mul(slope_at(Nonlinearity::kGelu, d, load(d, x, i), gate), load(d, dy_then_dx, i));
    store(dx, d, dy_then_dx, i);
    add_to(d, dx, sums, i);
  });
}

void glu(Nonlinearity function, Elements x, int64_t n, Elements y) {
  for_each_gate(function, x + n, n, [=](auto d, int64_t i, auto gate) HWY_ATTR {
    store(hn::Mul(hn::Mul(load(d, x, n + i), gate), load(d, x, i)), d, y, i);
  });
}

void glu_backward(Nonlinearity function, Elements x, Elements dy, int64_t n, Elements dx) {
  for_each_gate(function, x + n, n, [=](auto d, int64_t i, auto gate) HWY_ATTR {
    const auto up = load(d, x, i);
    const auto gating = load(d, x, n + i);
    const auto from_above = load(d, dy, i);
    store(hn::Mul(from_above, hn::Mul(gating, gate)), d, dx, i);
    store(hn::Mul(from_above, hn::Mul(up, slope_at(function, d, gating, gate))), d, dx, n + i);
  });
}

void rope(const float* cos_sin, int64_t pairs, bool backward, int64_t heads, int64_t head_dim, Elements x) {
  for (int64_t head = 0; head < heads * head_dim; head += head_dim) {
    for_each_vector(pairs, [=](auto d, int64_t i) HWY_ATTR {
      const auto cosine = hn::LoadU(d, cos_sin + i);
      const auto sine = hn::Mul(hn::LoadU(d, cos_sin + pairs + i), hn::Set(d, backward ? -1.0F : 1.0F));
      const auto first = load(d, x, head + i);
      const auto second = load(d, x, head + pairs + i);
      store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), d, x, head + i);
      store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), d, x, head + pairs + i);
    });
  }
}

void adamw(const AdamWFactors& factors, float gradient_scale, int64_t n, float* weight, float* gradient,
           float* first, float* second, Elements working_copy) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto g = hn::Mul(hn::LoadU(d, gradient + i), hn::Set(d, gradient_scale));
    auto m = hn::LoadU(d, first + i);
    m = hn::MulAdd(hn::Sub(g, m), hn::Set(d, factors.one_minus_beta1), m);
    const auto v = hn::MulAdd(hn::Mul(g, hn::Set(d, factors.one_minus_beta2)), g,
                              hn::Mul(hn::LoadU(d, second + i), hn::Set(d, factors.beta2)));
    const auto denominator =
        hn::MulAdd(hn::Sqrt(v), hn::Set(d, factors.inverse_root_correction2), hn::Set(d, factors.eps));
    const auto decayed = hn::Mul(hn::LoadU(d, weight + i), hn::Set(d, factors.decay));
    const auto updated = hn::NegMulAdd(hn::Div(m, denominator), hn::Set(d, factors.step_size), decayed);
    hn::StoreU(updated, d, weight + i);
    if (working_copy) store(updated, d, working_copy, i);
    hn::StoreU(m, d, first + i);
    hn::StoreU(v, d, second + i);
    hn::StoreU(hn::Zero(d), d, gradient + i);
  });
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord::cpu {

HWY_EXPORT(scale);
HWY_EXPORT(add_scaled);
HWY_EXPORT(multiply);
HWY_EXPORT(largest);
HWY_EXPORT(dot_product);
HWY_EXPORT(weighted_sum);
HWY_EXPORT(exponentiate);
HWY_EXPORT(add_rows);
HWY_EXPORT(normalize);
HWY_EXPORT(normalize_backward);
HWY_EXPORT(gelu);
HWY_EXPORT(gelu_backward);
HWY_EXPORT(glu);
HWY_EXPORT(glu_backward);
HWY_EXPORT(rope);
HWY_EXPORT(adamw);

void scale(Elements x, float factor, int64_t n, Elements out) {
  HWY_DYNAMIC_DISPATCH(scale)(x, factor, n, out);
}
void add_scaled(Elements x, float factor, int64_t n, Elements sums) {
  HWY_DYNAMIC_DISPATCH(add_scaled)(x, factor, n, sums);
}
void multiply(Elements factors, int64_t n, Elements x) { HWY_DYNAMIC_DISPATCH(multiply)(factors, n, x); }
float largest(Elements x, int64_t n) { return HWY_DYNAMIC_DISPATCH(largest)(x, n); }
float dot_product(Elements a, Elements b, int64_t n) { return HWY_DYNAMIC_DISPATCH(dot_product)(a, b, n); }
void weighted_sum(const Elements* rows, const float* factors, int64_t count, Elements addend, int64_t n,
                  Elements out) {
  HWY_DYNAMIC_DISPATCH(weighted_sum)(rows, factors, count, addend, n, out);
}
float exponentiate(Elements x, float shift, int64_t n, float* out) {
  return HWY_DYNAMIC_DISPATCH(exponentiate)(x, shift, n, out);
}
void add_rows(Elements x, int64_t rows, int64_t stride, int64_t n, float* out) {
  HWY_DYNAMIC_DISPATCH(add_rows)(x, rows, stride, n, out);
}
void normalize(const NormRows& norm, const float* bias, float epsilon, StridedRows y) {
  HWY_DYNAMIC_DISPATCH(normalize)(norm, bias, epsilon, y);
}
void normalize_backward(const NormRows& norm, StridedRows dy, bool accumulate, StridedRows dx,
                        NormGradients sums) {
  HWY_DYNAMIC_DISPATCH(normalize_backward)(norm, dy, accumulate, dx, sums);
}
void gelu(Elements x, int64_t n, Elements y) { HWY_DYNAMIC_DISPATCH(gelu)(x, n, y); }
void gelu_backward(Elements x, int64_t n, Elements dy_then_dx, float* sums) {
  HWY_DYNAMIC_DISPATCH(gelu_backward)(x, n, dy_then_dx, sums);
}
void glu(Nonlinearity function, Elements x, int64_t n, Elements y) {
  HWY_DYNAMIC_DISPATCH(glu)(function, x, n, y);
}
void glu_backward(Nonlinearity function, Elements x, Elements dy, int64_t n, Elements dx) {
  HWY_DYNAMIC_DISPATCH(glu_backward)(function, x, dy, n, dx);
}
void rope(const float* cos_sin, int64_t pairs, bool backward, int64_t heads, int64_t head_dim, Elements x) {
  HWY_DYNAMIC_DISPATCH(rope)(cos_sin, pairs, backward, heads, head_dim, x);
}
void adamw(const AdamWFactors& factors, float gradient_scale, int64_t n, float* weight, float* gradient,
           float* first, float* second, Elements working_copy) {
  HWY_DYNAMIC_DISPATCH(adamw)(factors, gradient_scale, n, weight, gradient, first, second, working_copy);
}

}  // namespace tlcoord::cpu
#endif
