// The matmuls' inner loops read their operands as 32-bit words, typed as floats. A word is one fp32 value, or
// a pair: two bf16 values that are neighbours along the depth. AVX-512 BF16 multiplies two pairs and adds
// both products to an fp32 sum in one instruction. Highway includes this once for each SIMD target, hence the
// toggled guard.
#if defined(TLCOORD_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TLCOORD_WORDS_INL_H
#undef TLCOORD_WORDS_INL_H
#else
#define TLCOORD_WORDS_INL_H
#endif

#include <cstring>

#include "common/base/host.h"
#include "worker/engine/device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

// One value of any type in each word.
template <typename T>
struct Widened {
  using Stored = T;
  static constexpr int64_t kValuesInAWord = 1;

  // `n` values that follow each other along the depth.
  static HWY_INLINE void pack_run(const Stored* from, int64_t n, float* words) { widen(from, n, words); }

  // From a matrix whose rows run across the depth. `rows_left` counts the row at `from` and those after it.
  template <typename D>
  static HWY_INLINE auto load_across(D d, const Stored* from, int64_t /*stride*/, int64_t /*rows_left*/) {
    return load_wide(d, from);
  }
};

// Two bf16 values in each word. A zero completes the last pair of an odd depth.
struct Paired {
  using Stored = BFloat16;
  static constexpr int64_t kValuesInAWord = 2;

  static HWY_INLINE void pack_run(const Stored* from, int64_t n, float* words) {
    words[(n - 1) / 2] = 0;
    std::memcpy(words, from, n * sizeof(Stored));
  }

  template <typename D>
  static HWY_INLINE auto load_across(D d, const Stored* from, int64_t stride, int64_t rows_left) {
    const auto first = hn::BitCast(
        d, hn::PromoteTo(hn::RebindToUnsigned<D>(), hn::LoadU(hn::Rebind<uint16_t, D>(), &from->bits)));
    return rows_left > 1 ? hn::Or(first, load_wide(d, from + stride)) : first;
  }
};

template <typename Words>
HWY_INLINE int64_t words_in(int64_t values) {
  return ceil_div(values, Words::kValuesInAWord);
}

// Whether rows of `n` values that lie `stride` apart need no packing.
template <typename Words>
HWY_INLINE bool is_made_of_words(const typename Words::Stored* first, int64_t n, int64_t stride) {
  return sizeof(*first) * Words::kValuesInAWord == sizeof(float) && n % Words::kValuesInAWord == 0 &&
         stride % Words::kValuesInAWord == 0 && reinterpret_cast<uintptr_t>(first) % sizeof(float) == 0;
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

constexpr bool kTargetHasPairs = true;

// This version of Highway lacks the next two instructions. Both flush subnormals to zero.
template <bool kPairs, typename V>
HWY_INLINE V multiply_add(V a, V b, V sum) {
  if constexpr (!kPairs) return hn::MulAdd(a, b, sum);
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}

// Rounds two vectors to bf16, and returns them side by side in one.
template <typename V>
HWY_INLINE V round_to_pairs(V left, V right) {
  V both;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both.raw) : "v"(right.raw), "v"(left.raw));
  return both;
}

#else

constexpr bool kTargetHasPairs = false;

template <bool kPairs, typename V>
HWY_INLINE V multiply_add(V a, V b, V sum) {
  static_assert(!kPairs);
  return hn::MulAdd(a, b, sum);
}

#endif

HWY_INLINE bool multiplies_in_pairs(const Tensor& a, const Tensor& b) {
  return kTargetHasPairs && a.dtype == DType::kBFloat16 && b.dtype == DType::kBFloat16 &&
         cores_double_in_bf16();
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
