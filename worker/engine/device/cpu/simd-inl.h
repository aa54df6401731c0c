// Vector helpers. Highway includes this once for each SIMD target, hence the toggled guard.
#if defined(TLCOORD_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TLCOORD_SIMD_INL_H
#undef TLCOORD_SIMD_INL_H
#else
#define TLCOORD_SIMD_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "worker/engine/device/cpu/elements.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::CappedTag<float, 16>;
using Single = hn::CappedTag<float, 1>;

HWY_INLINE int64_t lanes() { return static_cast<int64_t>(hn::Lanes(Wide())); }

template <typename D>
HWY_INLINE auto load_wide(D d, const float* from) {
  return hn::LoadU(d, from);
}

template <typename D>
HWY_INLINE auto load_wide(D d, const BFloat16* from) {
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), &from->bits);
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
}

template <typename D>
HWY_INLINE auto load_wide(D d, const Float16* from) {
  const hn::Rebind<hwy::float16_t, D> half;
  return hn::PromoteTo(d, hn::BitCast(half, hn::LoadU(hn::Rebind<uint16_t, D>(), &from->bits)));
}

// The branch goes the same way throughout a loop, so it costs next to nothing.
template <typename D>
HWY_INLINE auto load(D d, Elements from, int64_t at) {
  return from.is_bf16() ? load_wide(d, from.bf16() + at) : hn::LoadU(d, from.fp32() + at);
}

// Leaves in each lane's upper half what BFloat16 makes of it: the nearest value, and of two the even one.
template <typename D, typename V>
HWY_INLINE auto round_to_bf16(D d, V values) {
  const hn::RebindToUnsigned<D> whole;
  const auto nan = hn::BitCast(d, hn::Set(whole, 0x7FC00000));
  const auto bits = hn::BitCast(whole, hn::IfThenElse(hn::IsNaN(values), nan, values));
  const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(whole, 1));
  return hn::Add(hn::Add(bits, hn::Set(whole, 0x7FFF)), is_odd);
}

template <typename V, typename D>
HWY_INLINE void store_narrow(V values, D d, BFloat16* to) {
  const hn::Rebind<uint16_t, D> half;
  const auto bits = hn::BitCast(hn::RebindToSigned<D>(), hn::ShiftRight<16>(round_to_bf16(d, values)));
  hn::StoreU(hn::DemoteTo(half, bits), half, &to->bits);
}

template <typename V, typename D>
HWY_INLINE void store(V values, D d, Elements to, int64_t at) {
  if (to.is_bf16()) {
    store_narrow(values, d, to.bf16() + at);
  } else {
    hn::StoreU(values, d, to.fp32() + at);
  }
}

// Two vectors side by side, which takes fewer shuffles in bf16 than two stores.
template <typename V>
HWY_INLINE void store_both(V left, V right, Wide d, BFloat16* to) {
#if HWY_TARGET == HWY_SCALAR
  store_narrow(left, d, to);
  store_narrow(right, d, to + 1);
#else
  const hn::Repartition<uint16_t, Wide> halves;
  hn::StoreU(hn::ConcatOdd(halves, hn::BitCast(halves, round_to_bf16(d, right)),
                           hn::BitCast(halves, round_to_bf16(d, left))),
             halves, &to->bits);
#endif
}

template <typename V>
HWY_INLINE void store_both(V left, V right, Wide d, float* to) {
  hn::StoreU(left, d, to);
  hn::StoreU(right, d, to + lanes());
}

// Calls `use` with a pointer of the elements' own type.
template <typename Use>
HWY_INLINE void with_type(Elements elements, Use use) {
  if (elements.is_bf16()) {
    use(elements.bf16());
  } else {
    use(elements.fp32());
  }
}

template <typename T>
HWY_INLINE void prefetch(const T* first, int64_t n) {
  for (int64_t i = 0; i < n; i += 64 / sizeof(T)) hwy::Prefetch(first + i);
}

HWY_INLINE void prefetch(Elements first, int64_t n) { prefetch(first.bytes(), n * first.element_bytes()); }

// Calls body(tag, i) over [0, n): whole vectors first, then single lanes.
template <typename Body>
HWY_INLINE HWY_FLATTEN void for_each_vector(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + lanes() <= n; i += lanes()) body(Wide(), i);
  for (; i < n; ++i) body(Single(), i);
}

// The sum of the vectors that term(tag, i) returns over [0, n).
template <typename Term>
HWY_INLINE HWY_FLATTEN float sum_over(int64_t n, Term term) {
  const Wide d;
  auto even = hn::Zero(d);
  auto odd = hn::Zero(d);
  int64_t i = 0;
  for (; i + 2 * lanes() <= n; i += 2 * lanes()) {
    even = hn::Add(even, term(d, i));
    odd = hn::Add(odd, term(d, i + lanes()));
  }
  for (; i + lanes() <= n; i += lanes()) even = hn::Add(even, term(d, i));
  float sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(even, odd)));
  for (; i < n; ++i) sum += hn::GetLane(term(Single(), i));
  return sum;
}

// For x within ±80, to two units in the last place, in half the time of Highway's. NaN stays NaN.
template <typename D, typename V>
HWY_INLINE V bounded_exp(D d, V x) {
  // This leaves n, the nearest whole number to x / ln 2, in the lowest bits as a float's biased exponent.
  const V rounder = hn::Set(d, 0x1.8p23F + 127);
  const V rounded = hn::MulAdd(x, hn::Set(d, 1.44269504F), rounder);
  const V n = hn::Sub(rounded, rounder);
  const V rest = hn::MulAdd(n, hn::Set(d, 2.12194440e-4F), hn::MulAdd(n, hn::Set(d, -0.693359375F), x));
  // The polynomial with the least relative error on ±ln 2 / 2.
  V sum = hn::MulAdd(rest, hn::Set(d, 0.00829031505F), hn::Set(d, 0.0418979302F));
  sum = hn::MulAdd(rest, sum, hn::Set(d, 0.166676357F));
  sum = hn::MulAdd(rest, sum, hn::Set(d, 0.499991506F));
  sum = hn::MulAdd(rest, sum, hn::Set(d, 0.999999702F));
  sum = hn::MulAdd(rest, sum, hn::Set(d, 1.0F));
  return hn::Mul(sum, hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), rounded))));
}

// Zero for results too small to matter, since subnormals slow every matmul that they enter.
template <typename D, typename V>
HWY_INLINE V exp_or_zero(D d, V x) {
  const auto is_tiny = hn::Lt(x, hn::Set(d, -60.0F));
  return hn::IfThenZeroElse(is_tiny, bounded_exp(d, hn::IfThenZeroElse(is_tiny, x)));
}

HWY_INLINE float largest_of(Elements x, int64_t n) {
  const Wide d;
  auto even = hn::Set(d, x[0]);
  auto odd = even;
  int64_t i = 0;
  for (; i + 2 * lanes() <= n; i += 2 * lanes()) {
    even = hn::Max(even, load(d, x, i));
    odd = hn::Max(odd, load(d, x, i + lanes()));
  }
  float result = hn::GetLane(hn::MaxOfLanes(d, hn::Max(even, odd)));
  for (; i < n; ++i) result = HWY_MAX(result, x[i]);
  return result;
}

// out = exp(x - shift); returns the sum. `out` may be x.
HWY_INLINE float exponentiate_into(Elements x, float shift, int64_t n, float* out) {
  return sum_over(n, [=](auto d, int64_t i) HWY_ATTR {
    const auto value = exp_or_zero(d, hn::Sub(load(d, x, i), hn::Set(d, shift)));
    hn::StoreU(value, d, out + i);
    return value;
  });
}

HWY_INLINE float dot(Elements a, Elements b, int64_t n) {
  return sum_over(n, [=](auto d, int64_t i) HWY_ATTR { return hn::Mul(load(d, a, i), load(d, b, i)); });
}

HWY_INLINE void copy_scaled(Elements x, float factor, int64_t n, Elements out) {
  for_each_vector(
      n, [=](auto d, int64_t i) HWY_ATTR { store(hn::Mul(load(d, x, i), hn::Set(d, factor)), d, out, i); });
}

template <typename Stored>
HWY_INLINE void widen(const Stored* from, int64_t n, float* to) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR { hn::StoreU(load_wide(d, from + i), d, to + i); });
}

// out = sums + bias + addend. The last two are optional.
HWY_INLINE void store_sums(const float* sums, Elements bias, Elements addend, int64_t n, Elements out) {
  for_each_vector(n, [=](auto d, int64_t i) HWY_ATTR {
    auto sum = hn::LoadU(d, sums + i);
    if (bias) sum = hn::Add(sum, load(d, bias, i));
    if (addend) sum = hn::Add(sum, load(d, addend, i));
    store(sum, d, out, i);
  });
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
