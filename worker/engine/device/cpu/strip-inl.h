// The inner loop of the matmuls, which strip.cc defines. Highway includes this once for each SIMD target,
// hence the toggled guard.
#if defined(TLCOORD_STRIP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TLCOORD_STRIP_INL_H
#undef TLCOORD_STRIP_INL_H
#else
#define TLCOORD_STRIP_INL_H
#endif

#include "worker/engine/device/cpu/matmul.h"
#include "worker/engine/device/cpu/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

// Processors with AVX-512 have twice the registers, and a second-level cache of 1 MiB or more.
constexpr bool kIsRoomy = HWY_TARGET <= HWY_AVX3;
constexpr int64_t kStripRows = kIsRoomy ? kTallestStrip : kTallestStrip / 2;

HWY_INLINE int64_t panel_width() { return 2 * lanes(); }

// Memory that is needed next. A little of it is prefetched with each step of the inner loop, so that the wait
// is hidden behind the arithmetic.
struct Lookahead {
  const std::byte* first = nullptr;
  int64_t bytes_a_step = 0;
};

// Up to kStripRows rows of a, and where their tiles go.
struct Strip {
  const float* a;
  int64_t a_stride;  // unless it is packed
  bool is_packed;    // the words of kTallestStrip rows lie side by side
  bool has_pairs;    // in the words of both a and b
  int64_t rows;
  int64_t depth;  // in words
  StridedRows out;
  StridedRows addend;  // optional
  Elements bias;       // optional
  Lookahead ahead;     // optional
};

// out = a · b + bias + addend, for `cols` columns of b. Those are packed into panels of [depth,
// panel_width()], of which the last is filled up.
void multiply_strip(const Strip& strip, const float* panels, int64_t cols);

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
