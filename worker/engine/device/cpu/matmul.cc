// A block of b is packed into panels two vectors wide, and stays in the second-level cache. Strips of a pass
// by it one at a time, and stay in the first. A strip and a panel make one tile of the output, in registers.

#include "worker/engine/device/cpu/matmul.h"

#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>

#include <array>
#include <type_traits>
#include <utility>

#include "worker/engine/device/cpu/transpose.h"
#include "worker/engine/device/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

// Processors with AVX-512 have twice the registers, and a second-level cache of 1 MiB or more.
constexpr bool kIsRoomy = HWY_TARGET <= HWY_AVX3;
constexpr int64_t kStripRows = kIsRoomy ? kTallestStrip : kTallestStrip / 2;
constexpr int64_t kBlockFloats = (kIsRoomy ? 128 : 48) << 10;
constexpr int64_t kMostDepth = 384;
constexpr int64_t kRowsPackedAtOnce = 8 * kTallestStrip;
constexpr int64_t kRowsKeptPacked = 8 * kRowsPackedAtOnce;  // for all blocks of b, in the third-level cache

HWY_INLINE int64_t panel_width() { return 2 * lanes(); }

// Up to kStripRows rows of a, and where their tiles go.
struct Strip {
  const float* a;
  int64_t a_stride;  // unless it is packed
  int64_t depth;
  float* out;
  const float* addend;
  const float* bias;
  int64_t out_stride;
};

// A packed strip has its rows' values side by side.
template <int kRows, bool kIsPacked>
HWY_NOINLINE void multiply_strip(const Strip& strip, const float* panel, int64_t cols) {
  const Wide d;
  const int64_t down = kIsPacked ? 1 : strip.a_stride;
  for (int64_t col = 0; col < cols; col += panel_width()) {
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
#pragma GCC unroll 4
    for (const float* end = panel + strip.depth * panel_width(); panel != end;
         panel += panel_width(), a += kIsPacked ? kStripRows : 1) {
      const auto b_left = hn::Load(d, panel);
      const auto b_right = hn::Load(d, panel + lanes());
      for_each_row([&](int64_t row, auto& left, auto& right) HWY_ATTR __attribute__((always_inline)) {
        const auto factor = hn::Set(d, a[row * down]);
        left = hn::MulAdd(factor, b_left, left);
        right = hn::MulAdd(factor, b_right, right);
      });
    }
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

template <bool kIsPacked>
void multiply_ragged_strip(const Strip& strip, int64_t rows, const float* block, int64_t cols) {
  static constexpr auto kByRows = []<int... kAbove>(std::integer_sequence<int, kAbove...>) {
    return std::array{&multiply_strip<kAbove + 1, kIsPacked>...};
  }
  (std::make_integer_sequence<int, kStripRows>());
  const int64_t whole = cols - cols % panel_width();
  kByRows[rows - 1](strip, block, whole);
  if (whole == cols) return;
  std::array<float, kStripRows * kWidestPanel> tile;  // NOLINT(*-member-init)
  kByRows[rows - 1]({strip.a, strip.a_stride, strip.depth, tile.data(), nullptr, nullptr, kWidestPanel},
                    block + whole * strip.depth, panel_width());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = whole; col < cols; ++col) {
      float sum = tile[row * kWidestPanel + col - whole];
      if (strip.bias != nullptr) sum += strip.bias[col];
      if (strip.addend != nullptr) sum += strip.addend[row * strip.out_stride + col];
      strip.out[row * strip.out_stride + col] = sum;
    }
  }
}

// Up to one panel of a transposed b. Weights of 16 bits are widened four rows at a time, within the
// first-level cache.
template <typename Stored>
void pack_transposed_panel(const Stored* from, int64_t stride, int64_t cols, int64_t depth, float* panel) {
  if constexpr (std::is_same_v<Stored, float>) {
    transpose(from, stride, cols, depth, panel, panel_width());
  } else {
    constexpr int64_t kAtOnce = 4;
    std::array<float, kAtOnce * kMostDepth> wide;  // NOLINT(*-member-init)
    for (int64_t col = 0; col < cols; col += kAtOnce) {
      const int64_t count = std::min(kAtOnce, cols - col);
      for (int64_t k = 0; k < count; ++k) {
        const Stored* narrow = from + (col + k) * stride;
        for (int64_t at = 0; at < depth; at += 32) hwy::Prefetch(narrow + kAtOnce * stride + at);
        for_each_vector(depth, [&](auto d, int64_t i) HWY_ATTR {
          hn::StoreU(load_wide(d, narrow + i), d, &wide[k * depth + i]);
        });
      }
      transpose(wide.data(), depth, count, depth, panel + col, panel_width());
    }
  }
}

// The last panel is filled up with zeros.
template <typename Stored>
void pack_panels(const MatrixView& b, Range depth, Range cols, float* block) {
  const Wide d;
  const Stored* first = row<Stored>(b.whole) + b.cols.begin;
  const int64_t stride = b.whole.cols;
  const int64_t width = panel_width();
  const int64_t whole = cols.size() - cols.size() % width;
  if (whole < cols.size()) std::fill_n(block + whole * depth.size(), width * depth.size(), 0.0F);
  if (b.is_transposed) {
    for (int64_t col = 0; col < cols.size(); col += width) {
      pack_transposed_panel(first + (cols.begin + col) * stride + depth.begin, stride,
                            std::min(width, cols.size() - col), depth.size(), block + col * depth.size());
    }
    return;
  }
  // A few rows at a time, since panels may lie a power of two apart.
  for (int64_t top = 0; top < depth.size(); top += 8) {
    const Stored* from = first + (depth.begin + top) * stride + cols.begin;
    const int64_t rows = std::min<int64_t>(8, depth.size() - top);
    for (int64_t col = 0; col < whole; col += width) {
      float* to = block + col * depth.size() + top * width;
      for (int64_t k = 0; k < rows; ++k) {
        hwy::Prefetch(from + (k + 8) * stride + col);
        hn::Store(load_wide(d, from + k * stride + col), d, to + k * width);
        hn::Store(load_wide(d, from + k * stride + col + lanes()), d, to + k * width + lanes());
      }
    }
    for (int64_t k = 0; k < rows && whole < cols.size(); ++k)
      std::copy_n(from + k * stride + whole, cols.size() - whole,
                  block + whole * depth.size() + (top + k) * width);
  }
}

// Of a transposed a, whose values for one row lie a whole stored row apart.
void pack_strips(const MatrixView& a, Range rows, Range depth, float* strips) {
  const int64_t whole = rows.size() - rows.size() % kStripRows;
  const int64_t stride = a.whole.cols;
  for (int64_t top = 0; top < depth.size(); top += 8) {
    const float* from = row(a.whole, depth.begin + top) + a.cols.begin + rows.begin;
    const int64_t count = std::min<int64_t>(8, depth.size() - top);
    for (int64_t k = 8; k < 16; ++k) {
      for (int64_t at = 0; at < rows.size(); at += 16) hwy::Prefetch(from + k * stride + at);
    }
    for (int64_t at = 0; at < whole; at += kStripRows) {
      float* to = strips + at * depth.size() + top * kStripRows;
      for (int64_t k = 0; k < count; ++k)
        std::memcpy(to + k * kStripRows, from + k * stride + at, kStripRows * sizeof(float));
    }
    for (int64_t k = 0; k < count && whole < rows.size(); ++k)
      std::copy_n(from + k * stride + whole, rows.size() - whole,
                  strips + whole * depth.size() + (top + k) * kStripRows);
  }
}

// The first block of a row of blocks packs a transposed a, and the others find it there.
void multiply_block(const Matmul& matmul, Range rows, Range depth, Range cols, bool is_first, float* block) {
  const auto& [a, b, out, first_addend, bias] = matmul;
  const Tensor& addend = depth.begin == 0 ? first_addend : out.whole;
  float* const strips = block + kBlockFloats;
  with_elements(matmul.b.whole,
                [&]<typename Stored>(const Stored*) { pack_panels<Stored>(matmul.b, depth, cols, block); });
  const int64_t left = out.cols.begin + cols.begin;
  for (int64_t top = rows.begin; top < rows.end; top += kStripRows) {
    const int64_t place = top - rows.begin;
    if (a.is_transposed && is_first && place % kRowsPackedAtOnce == 0)
      pack_strips(a, {top, std::min(rows.end, top + kRowsPackedAtOnce)}, depth,
                  strips + place * depth.size());
    const Strip strip{
        .a = a.is_transposed ? strips + place * depth.size() : row(a.whole, top) + a.cols.begin + depth.begin,
        .a_stride = a.whole.cols,
        .depth = depth.size(),
        .out = row(out.whole, top) + left,
        .addend = addend ? row(addend, top) + left : nullptr,
        .bias = bias && depth.begin == 0 ? row(bias) + cols.begin : nullptr,
        .out_stride = out.whole.cols};
    (a.is_transposed
         ? multiply_ragged_strip<true>
         : multiply_ragged_strip<false>)(strip, std::min(kStripRows, rows.end - top), block, cols.size());
  }
}

void multiply_part(const Matmul& matmul, Range rows, Range cols) {
  thread_local const auto scratch = hwy::AllocateAligned<float>(kBlockFloats + kRowsKeptPacked * kMostDepth);
  const int64_t depth = cols_of(matmul.a);
  const int64_t depth_at_once = round_up(even_part(depth, kMostDepth), 16);
  const int64_t widest = kBlockFloats / depth_at_once / kWidestPanel * kWidestPanel;
  const int64_t cols_at_once = round_up(even_part(cols.size(), widest), kWidestPanel);
  const auto multiply = [&](Range some_rows, int64_t index, int64_t left) {
    multiply_block(matmul, some_rows, chunk(depth, depth_at_once, index),
                   {left, std::min(cols.end, left + cols_at_once)}, left == cols.begin, scratch.get());
  };
  if (!matmul.a.is_transposed) {
    for (int64_t left = cols.begin; left < cols.end; left += cols_at_once) {
      for (int64_t index = 0; index < ceil_div(depth, depth_at_once); ++index) multiply(rows, index, left);
    }
    return;
  }
  const int64_t rows_at_once = round_up(even_part(rows.size(), kRowsKeptPacked), kTallestStrip);
  for (int64_t top = rows.begin; top < rows.end; top += rows_at_once) {
    for (int64_t index = 0; index < ceil_div(depth, depth_at_once); ++index) {
      for (int64_t left = cols.begin; left < cols.end; left += cols_at_once)
        multiply({top, std::min(rows.end, top + rows_at_once)}, index, left);
    }
  }
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord::cpu {

HWY_EXPORT(multiply_part);

void multiply_part(const Matmul& matmul, Range rows, Range cols) {
  HWY_DYNAMIC_DISPATCH(multiply_part)(matmul, rows, cols);
}

}  // namespace tlcoord::cpu
#endif
