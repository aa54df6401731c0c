// Loads of weights that are held in 16 bits. Highway includes this once for each SIMD target, hence the
// toggled guard.
#if defined(TLCOORD_WIDEN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TLCOORD_WIDEN_INL_H
#undef TLCOORD_WIDEN_INL_H
#else
#define TLCOORD_WIDEN_INL_H
#endif

#include "common/base/dtype.h"
#include "worker/engine/device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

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

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
