// A strip of a and a panel of b make one tile of a matmul's output, in registers.

#include <hwy/cache_control.h>

#include <array>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/strip.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

template <int kRows>
HWY_INLINE void prefetch_column(const StridedRows& rows, int64_t col) {
  const int64_t size = rows.first.element_bytes();
#pragma GCC unroll 12
  for (int64_t row = 0; row < kRows; ++row)
    hwy::Prefetch(rows.first.bytes() + (row * rows.stride + col) * size);
}

template <bool kPairs, typename V, typename T>
HWY_INLINE void store_row(V left, V right, T* to) {
  if constexpr (kPairs && std::is_same_v<T, BFloat16>) {
    hn::StoreU(round_to_pairs(left, right), Wide(), reinterpret_cast<float*>(to));
  } else {
    store_both(left, right, Wide(), to);
  }
}

template <int kRows, bool kIsPacked, bool kPairs, bool kLooksAhead = false>
HWY_NOINLINE HWY_FLATTEN void multiply_tiles(const Strip& strip, const float* panel, int64_t cols) {
  const Wide d;
  const int64_t down = kIsPacked ? 1 : strip.a_stride;
  const std::byte* ahead = strip.ahead.first;
  const int64_t ahead_step = strip.ahead.bytes_a_step;
  const StridedRows& out = strip.out;
  const StridedRows& addend = strip.addend;
  for (int64_t col = 0; col < cols; col += panel_width()) {
    // Not an array, which cannot hold vectors whose size is known only when running.
    const auto z = hn::Zero(d);
    auto l0 = z, l1 = z, l2 = z, l3 = z, l4 = z, l5 = z, l6 = z, l7 = z, l8 = z, l9 = z, l10 = z, l11 = z;
    auto r0 = z, r1 = z, r2 = z, r3 = z, r4 = z, r5 = z, r6 = z, r7 = z, r8 = z, r9 = z, r10 = z, r11 = z;
    const auto for_each_row = [&](auto use) HWY_ATTR {
      use(0, l0, r0);
      if (kRows > 1) use(1, l1, r1);
      if (kRows > 2) use(2, l2, r2);
      if (kRows > 3) use(3, l3, r3);
      if (kRows > 4) use(4, l4, r4);
      if (kRows > 5) use(5, l5, r5);
      if (kRows > 6) use(6, l6, r6);
      if (kRows > 7) use(7, l7, r7);
      if (kRows > 8) use(8, l8, r8);
      if (kRows > 9) use(9, l9, r9);
      if (kRows > 10) use(10, l10, r10);
      if (kRows > 11) use(11, l11, r11);
    };
    prefetch_column<kRows>(out, col + panel_width() - 1);
    if (addend) prefetch_column<kRows>(addend, col + panel_width() - 1);
    const float* a = strip.a;
#pragma GCC unroll 4
    for (const float* end = panel + strip.depth * panel_width(); panel != end;
         panel += panel_width(), a += kIsPacked ? kTallestStrip : 1, ahead += ahead_step) {
      if (kLooksAhead) hwy::Prefetch(ahead);
      const auto b_left = hn::Load(d, panel);
      const auto b_right = hn::Load(d, panel + lanes());
      for_each_row([&](int64_t row, auto& left, auto& right) HWY_ATTR {
        const auto factor = hn::Set(d, a[row * down]);
        left = multiply_add<kPairs>(factor, b_left, left);
        right = multiply_add<kPairs>(factor, b_right, right);
      });
    }
    const auto add = [&](const auto* values, int64_t stride) HWY_ATTR {
      for_each_row([&](int64_t row, auto& left, auto& right) HWY_ATTR {
        left = hn::Add(left, load_wide(d, values + row * stride + col));
        right = hn::Add(right, load_wide(d, values + row * stride + col + lanes()));
      });
    };
    if (strip.bias) with_type(strip.bias, [&](const auto* values) HWY_ATTR { add(values, 0); });
    if (addend) with_type(addend.first, [&](const auto* values) HWY_ATTR { add(values, addend.stride); });
    with_type(out.first, [&](auto* values) HWY_ATTR {
      for_each_row([&, stride = out.stride](int64_t row, auto left, auto right)
                       HWY_ATTR { store_row<kPairs>(left, right, values + row * stride + col); });
    });
  }
}

// Multiplies the strip's first kRows rows if it has so many, and removes them from it.
template <int kRows, bool kIsPacked, bool kPairs>
HWY_INLINE void take_rows(Strip& strip, const float* panels, int64_t cols) {
  if (strip.rows < kRows) return;
  multiply_tiles<kRows, kIsPacked, kPairs>(strip, panels, cols);
  strip.rows -= kRows;
  strip.a += kRows * (kIsPacked ? 1 : strip.a_stride);
  strip.out = strip.out.from(kRows, 0);
  strip.addend = strip.addend.from(kRows, 0);
}

// Kernels exist for only a few heights, since each takes long to compile.
template <bool kIsPacked, bool kPairs>
void multiply_whole_panels(const Strip& strip, const float* panels, int64_t cols) {
  if (strip.rows == kStripRows && !kIsPacked && strip.ahead.first != nullptr)
    return multiply_tiles<kStripRows, false, kPairs, true>(strip, panels, cols);
  if (strip.rows == kStripRows) return multiply_tiles<kStripRows, kIsPacked, kPairs>(strip, panels, cols);
  Strip rest = strip;
  if constexpr (kStripRows > 8) take_rows<8, kIsPacked, kPairs>(rest, panels, cols);
  take_rows<4, kIsPacked, kPairs>(rest, panels, cols);
  take_rows<2, kIsPacked, kPairs>(rest, panels, cols);
  take_rows<1, kIsPacked, kPairs>(rest, panels, cols);
}

void multiply_strip(const Strip& strip, const float* panels, int64_t cols) {
  auto multiply = strip.is_packed ? multiply_whole_panels<true, false> : multiply_whole_panels<false, false>;
  if (strip.has_pairs) {
    multiply = strip.is_packed ? multiply_whole_panels<true, kTargetHasPairs>
                               : multiply_whole_panels<false, kTargetHasPairs>;
  }
  const int64_t whole = cols - cols % panel_width();
  multiply(strip, panels, whole);
  if (whole == cols) return;

  std::array<float, kStripRows * kWidestPanel> tile;  // NOLINT(*-member-init)
  Strip into_tile = strip;
  into_tile.out = {tile.data(), kWidestPanel};
  into_tile.addend = {};
  into_tile.bias = {};
  multiply(into_tile, panels + whole * strip.depth, panel_width());
  for (int64_t row = 0; row < strip.rows; ++row) {
    store_sums(&tile[row * kWidestPanel], strip.bias + whole, strip.addend[row] + whole, cols - whole,
               strip.out[row] + whole);
  }
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
