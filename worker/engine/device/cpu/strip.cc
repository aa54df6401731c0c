// A strip of a and a panel of b make one tile of a matmul's output, in registers.

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/strip.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

constexpr int64_t kStepsPerPrefetch = 4;

template <int kRows, bool kIsPacked>
HWY_NOINLINE void multiply_tiles(const Strip& strip, const float* panel, int64_t cols) {
  const Wide d;
  const int64_t down = kIsPacked ? 1 : strip.a_stride;
  const int64_t ahead_step = ceil_div(strip.ahead.run_bytes * kStepsPerPrefetch, strip.depth);
  const std::byte* run = strip.ahead.first_run;
  for (int64_t col = 0; col < cols; col += panel_width(), run += strip.ahead.between_runs) {
    // Not an array, which cannot hold vectors whose size is known only when running.
    const auto z = hn::Zero(d);
    auto l0 = z, l1 = z, l2 = z, l3 = z, l4 = z, l5 = z, l6 = z, l7 = z, l8 = z, l9 = z, l10 = z, l11 = z;
    auto r0 = z, r1 = z, r2 = z, r3 = z, r4 = z, r5 = z, r6 = z, r7 = z, r8 = z, r9 = z, r10 = z, r11 = z;
    const auto for_each_row = [&](auto use) HWY_ATTR __attribute__((always_inline)) {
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
    for (int64_t row = 0; row < kRows; ++row) {
      hwy::Prefetch(strip.out + row * strip.out_stride + col + panel_width() - 1);
      if (strip.addend != nullptr)
        hwy::Prefetch(strip.addend + row * strip.out_stride + col + panel_width() - 1);
    }
    const float* a = strip.a;
    const auto step = [&]() HWY_ATTR __attribute__((always_inline)) {
      const auto b_left = hn::Load(d, panel);
      const auto b_right = hn::Load(d, panel + lanes());
      for_each_row([&](int64_t row, auto& left, auto& right) HWY_ATTR __attribute__((always_inline)) {
        const auto factor = hn::Set(d, a[row * down]);
        left = hn::MulAdd(factor, b_left, left);
        right = hn::MulAdd(factor, b_right, right);
      });
      panel += panel_width();
      a += kIsPacked ? kPackRows : 1;
    };
    const std::byte* ahead = run;
    for (int64_t todo = strip.depth / kStepsPerPrefetch; todo > 0; --todo, ahead += ahead_step) {
      hwy::Prefetch(ahead);
#pragma GCC unroll 4
      for (int64_t k = 0; k < kStepsPerPrefetch; ++k) step();
    }
    for (int64_t todo = strip.depth % kStepsPerPrefetch; todo > 0; --todo) step();
    for_each_row([&, strip ](int64_t row, auto left, auto right) HWY_ATTR __attribute__((always_inline)) {
      const int64_t at = row * strip.out_stride + col;
      if (strip.bias != nullptr) {
        left = hn::Add(left, hn::LoadU(d, strip.bias + col));
        right = hn::Add(right, hn::LoadU(d, strip.bias + col + lanes()));
      }
      if (strip.addend != nullptr) {
        left = hn::Add(left, hn::LoadU(d, strip.addend + at));
        right = hn::Add(right, hn::LoadU(d, strip.addend + at + lanes()));
      }
      hn::StoreU(left, d, strip.out + at);
      hn::StoreU(right, d, strip.out + at + lanes());
    });
  }
}

template <bool kIsPacked, int... kAbove>
constexpr auto by_rows(std::integer_sequence<int, kAbove...> /*rows*/) {
  return std::array{&multiply_tiles<kAbove + 1, kIsPacked>...};
}

void multiply_strip(const Strip& strip, const float* panels, int64_t cols) {
  constexpr auto kAllRows = std::make_integer_sequence<int, kStripRows>();
  static constexpr std::array kKernels{by_rows<false>(kAllRows), by_rows<true>(kAllRows)};
  const auto multiply = kKernels[strip.is_packed ? 1 : 0][strip.rows - 1];
  const int64_t whole = cols - cols % panel_width();
  multiply(strip, panels, whole);
  if (whole == cols) return;

  std::array<float, kStripRows * kWidestPanel> tile;  // NOLINT(*-member-init)
  Strip into_tile = strip;
  into_tile.out = tile.data();
  into_tile.out_stride = kWidestPanel;
  into_tile.addend = nullptr;
  into_tile.bias = nullptr;
  multiply(into_tile, panels + whole * strip.depth, panel_width());
  for (int64_t row = 0; row < strip.rows; ++row) {
    for (int64_t col = whole; col < cols; ++col) {
      float sum = tile[row * kWidestPanel + col - whole];
      if (strip.bias != nullptr) sum += strip.bias[col];
      if (strip.addend != nullptr) sum += strip.addend[row * strip.out_stride + col];
      strip.out[row * strip.out_stride + col] = sum;
    }
  }
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
