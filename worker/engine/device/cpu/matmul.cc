// A block of b is packed into panels two vectors wide, and stays in the second-level cache. Strips of a pass
// by it one at a time, and stay in the first. Operands of 16 bits are widened as they are packed.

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

#include "worker/engine/device/cpu/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

constexpr int64_t kBlockFloats = (kIsRoomy ? 128 : 48) << 10;
static_assert(kBlockFloats <= kMostKeptFloats);
constexpr int64_t kMostDepth = 384;
constexpr int64_t kRowsPackedAtOnce = 8 * kTallestStrip;
// Rows whose packed strips, or whose unfinished sums, wait in the third-level cache for the next block of b.
constexpr int64_t kMostRows = 11 * kRowsPackedAtOnce;

// A thread's memory for packing, whose size does not depend on the matrices. Only what is used gets touched.
struct Scratch {
  hwy::AlignedFreeUniquePtr<float[]> panels = hwy::AllocateAligned<float>(kMostKeptFloats);
  hwy::AlignedFreeUniquePtr<float[]> strips = hwy::AllocateAligned<float>(kMostRows * kMostDepth);
  // A depth is cut into blocks of more than half of kMostDepth, which bounds their width.
  hwy::AlignedFreeUniquePtr<float[]> sums =
      hwy::AllocateAligned<float>(kMostRows * 2 * kBlockFloats / kMostDepth);
  SharedOperand last_shared;  // by the part before, which left it in `panels` or `strips` if it fits
};

// Where a block's operand is packed to, and whether an earlier block has done that already.
struct Packed {
  float* values;
  bool is_ready;
};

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
        prefetch(narrow + kAtOnce * stride, depth);
        widen(narrow, depth, &wide[k * depth]);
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
template <typename Stored>
void pack_strips(const MatrixView& a, Range rows, Range depth, float* strips) {
  const hn::CappedTag<float, 4> d;
  const int64_t whole = rows.size() - rows.size() % kTallestStrip;
  const int64_t stride = a.whole.cols;
  for (int64_t top = 0; top < depth.size(); top += 8) {
    const Stored* from = row<Stored>(a.whole, depth.begin + top) + a.cols.begin + rows.begin;
    const int64_t count = std::min<int64_t>(8, depth.size() - top);
    for (int64_t k = 8; k < 16; ++k) prefetch(from + k * stride, rows.size());
    for (int64_t at = 0; at < whole; at += kTallestStrip) {
      float* to = strips + at * depth.size() + top * kTallestStrip;
      for (int64_t k = 0; k < count; ++k) {
#pragma GCC unroll 3
        for (size_t i = 0; i < kTallestStrip; i += hn::Lanes(d))
          hn::StoreU(load_wide(d, from + k * stride + at + i), d, to + k * kTallestStrip + i);
      }
    }
    for (int64_t k = 0; k < count && whole < rows.size(); ++k)
      std::copy_n(from + k * stride + whole, rows.size() - whole,
                  strips + whole * depth.size() + (top + k) * kTallestStrip);
  }
}

// The strip of a that begins at row `top` of `rows`, without its output. An fp32 a is read in place, unless
// it is transposed.
Strip strip_of(const MatrixView& a, Range rows, int64_t top, Range depth, Packed packed) {
  float* const strips = packed.values;
  Strip strip{
      .is_packed = a.is_transposed, .rows = std::min(kStripRows, rows.end - top), .depth = depth.size()};
  const bool is_bf16 = a.whole.dtype == DType::kBFloat16;
  if (a.is_transposed) {
    const int64_t place = top - rows.begin;
    if (!packed.is_ready && place % kRowsPackedAtOnce == 0) {
      const auto pack = is_bf16 ? pack_strips<BFloat16> : pack_strips<float>;
      pack(a, {top, std::min(rows.end, top + kRowsPackedAtOnce)}, depth, strips + place * depth.size());
    }
    strip.a = strips + (place - place % kTallestStrip) * depth.size() + place % kTallestStrip;
    return strip;
  }
  const Elements first = Elements(a.whole, top) + a.cols.begin + depth.begin;
  strip.a = is_bf16 ? strips : first.fp32();
  strip.a_stride = is_bf16 ? round_up(depth.size(), 16) : a.whole.cols;
  for (int64_t r = 0; is_bf16 && r < strip.rows; ++r) {
    prefetch(first.bf16() + (r + kStripRows) * a.whole.cols, depth.size());
    widen(first.bf16() + r * a.whole.cols, depth.size(), strips + r * strip.a_stride);
  }
  return strip;
}

void multiply_block(const Matmul& matmul, Range rows, Range depth, Range cols, Packed strips, Packed panels,
                    float* partial_sums) {
  const auto& [a, b, out, addend, bias] = matmul;
  if (!panels.is_ready) {
    with_elements(matmul.b.whole, [&]<typename Stored>(const Stored*) {
      pack_panels<Stored>(matmul.b, depth, cols, panels.values);
    });
  }
  const bool is_first = depth.begin == 0;
  const bool is_last = depth.end == cols_of(a);
  const StridedRows target = rows_in(out.whole).from(rows.begin, out.cols.begin + cols.begin);
  // A bf16 output is rounded once, after the last block of the depth.
  const StridedRows sums =
      target.first.is_bf16() ? StridedRows{partial_sums, round_up(cols.size(), 16)} : target;
  const StridedRows from = is_first ? rows_in(addend).from(rows.begin, out.cols.begin + cols.begin) : sums;
  const StridedRows to = is_last ? target : sums;
  for (int64_t top = rows.begin; top < rows.end; top += kStripRows) {
    Strip strip = strip_of(a, rows, top, depth, strips);
    strip.out = to.from(top - rows.begin, 0);
    strip.addend = from.from(top - rows.begin, 0);
    strip.bias = is_first ? Elements(bias) + cols.begin : Elements();
    multiply_strip(strip, panels.values, cols.size());
  }
}

// How a part is cut into blocks that fit the caches.
struct Blocking {
  Blocking(const Matmul& matmul, Range rows, Range cols)
      : depth_at_once(round_up(even_part(cols_of(matmul.a), kMostDepth), 16)),
        depth_blocks(ceil_div(cols_of(matmul.a), depth_at_once)) {
    const int64_t widest = kBlockFloats / depth_at_once / kWidestPanel * kWidestPanel;
    cols_at_once = round_up(even_part(cols.size(), widest), kWidestPanel);
    col_blocks = ceil_div(cols.size(), cols_at_once);
    const bool has_partial_sums = depth_blocks > 1 && matmul.out.whole.dtype == DType::kBFloat16;
    reuses_strips = matmul.a.is_transposed && !has_partial_sums;
    rows_at_once = rows.size();
    if (has_partial_sums || reuses_strips)
      rows_at_once = round_up(even_part(rows.size(), kMostRows), kTallestStrip);
  }

  int64_t depth_at_once;
  int64_t depth_blocks;
  int64_t cols_at_once;
  int64_t col_blocks;
  int64_t rows_at_once;
  // If so, the blocks of one depth follow each other, and the first packs a for all. Otherwise the blocks of
  // the same columns do.
  bool reuses_strips;
};

void multiply_part(const Matmul& matmul, Range rows, Range cols, SharedOperand shared) {
  thread_local Scratch scratch;
  const Blocking cut(matmul, rows, cols);
  const int64_t blocks = cut.depth_blocks * cut.col_blocks;
  const int64_t block_floats = cut.depth_at_once * cut.cols_at_once;
  const bool keeps_b = shared.which == SharedOperand::Which::kB && blocks * block_floats <= kMostKeptFloats;
  const bool keeps_a = shared.which == SharedOperand::Which::kA && cut.reuses_strips &&
                       cut.depth_blocks * round_up(rows.size(), kTallestStrip) <= kMostRows;
  const bool has_kept = std::exchange(scratch.last_shared, shared) == shared;
  for (int64_t top = rows.begin; top < rows.end; top += cut.rows_at_once) {
    for (int64_t index = 0; index < blocks; ++index) {
      const int64_t depth_block = cut.reuses_strips ? index / cut.col_blocks : index % cut.depth_blocks;
      const int64_t col_block = cut.reuses_strips ? index % cut.col_blocks : index / cut.depth_blocks;
      Packed strips{scratch.strips.get(), cut.reuses_strips && col_block > 0};
      Packed panels{scratch.panels.get(), false};
      if (keeps_a) {
        strips.values += depth_block * cut.rows_at_once * cut.depth_at_once;
        strips.is_ready = strips.is_ready || has_kept;
      }
      if (keeps_b) panels = {panels.values + index * block_floats, has_kept};
      const int64_t left = cols.begin + col_block * cut.cols_at_once;
      multiply_block(matmul, {top, std::min(rows.end, top + cut.rows_at_once)},
                     chunk(cols_of(matmul.a), cut.depth_at_once, depth_block),
                     {left, std::min(cols.end, left + cut.cols_at_once)}, strips, panels, scratch.sums.get());
    }
  }
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord::cpu {

HWY_EXPORT(multiply_part);

void multiply_part(const Matmul& matmul, Range rows, Range cols, SharedOperand shared) {
  HWY_DYNAMIC_DISPATCH(multiply_part)(matmul, rows, cols, shared);
}

}  // namespace tlcoord::cpu
#endif
