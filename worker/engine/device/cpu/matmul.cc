// A block of b is packed into panels two vectors wide, and stays in the second-level cache. Strips of a pass
// by it one at a time, and stay in the first. Operands of 16 bits are widened as they are packed.

#include "worker/engine/device/cpu/matmul.h"

#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>

#include <array>
#include <type_traits>

#include "worker/engine/device/cpu/transpose.h"
#include "worker/engine/device/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

constexpr int64_t kBlockFloats = (kIsRoomy ? 128 : 48) << 10;
constexpr int64_t kMostDepth = 384;
constexpr int64_t kRowsPackedAtOnce = 8 * kTallestStrip;
// Rows whose packed strips, or whose unfinished sums, wait in the third-level cache for the next block of b.
constexpr int64_t kMostRows = 11 * kRowsPackedAtOnce;

// A thread's memory for packing, whose size does not depend on the matrices. Only what is used gets touched.
struct Scratch {
  hwy::AlignedFreeUniquePtr<float[]> block = hwy::AllocateAligned<float>(kBlockFloats);
  hwy::AlignedFreeUniquePtr<float[]> strips = hwy::AllocateAligned<float>(kMostRows * kMostDepth);
  // A depth is cut into blocks of more than half of kMostDepth, which bounds their width.
  hwy::AlignedFreeUniquePtr<float[]> sums =
      hwy::AllocateAligned<float>(kMostRows * 2 * kBlockFloats / kMostDepth);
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
  const int64_t whole = rows.size() - rows.size() % kPackRows;
  const int64_t stride = a.whole.cols;
  for (int64_t top = 0; top < depth.size(); top += 8) {
    const Stored* from = row<Stored>(a.whole, depth.begin + top) + a.cols.begin + rows.begin;
    const int64_t count = std::min<int64_t>(8, depth.size() - top);
    for (int64_t k = 8; k < 16; ++k) prefetch(from + k * stride, rows.size());
    for (int64_t at = 0; at < whole; at += kPackRows) {
      float* to = strips + at * depth.size() + top * kPackRows;
      for (int64_t k = 0; k < count; ++k) {
#pragma GCC unroll 3
        for (size_t i = 0; i < kPackRows; i += hn::Lanes(d))
          hn::StoreU(load_wide(d, from + k * stride + at + i), d, to + k * kPackRows + i);
      }
    }
    for (int64_t k = 0; k < count && whole < rows.size(); ++k)
      std::copy_n(from + k * stride + whole, rows.size() - whole,
                  strips + whole * depth.size() + (top + k) * kPackRows);
  }
}

// The strip of a that begins at row `top` of `rows`, without its output. An fp32 a is read in place, unless
// it is transposed. A transposed a is packed if `packs`, and otherwise is in `strips` from the block before.
Strip strip_of(const MatrixView& a, Range rows, int64_t top, Range depth, bool packs, float* strips) {
  Strip strip{
      .is_packed = a.is_transposed, .rows = std::min(kStripRows, rows.end - top), .depth = depth.size()};
  const bool is_bf16 = a.whole.dtype == DType::kBFloat16;
  if (a.is_transposed) {
    const int64_t place = top - rows.begin;
    if (packs && place % kRowsPackedAtOnce == 0) {
      const auto pack = is_bf16 ? pack_strips<BFloat16> : pack_strips<float>;
      pack(a, {top, std::min(rows.end, top + kRowsPackedAtOnce)}, depth, strips + place * depth.size());
    }
    strip.a = strips + (place - place % kPackRows) * depth.size() + place % kPackRows;
    const Elements next(strips + (place + kPackRows) * depth.size());
    strip.ahead = {next.bytes(), depth.size() * next.element_bytes(), depth.size() * next.element_bytes()};
    return strip;
  }
  const Elements first = Elements(a.whole, top) + a.cols.begin + depth.begin;
  strip.ahead = {(first + kStripRows * a.whole.cols).bytes(), a.whole.cols * first.element_bytes(),
                 depth.size() * first.element_bytes()};
  strip.a = is_bf16 ? strips : first.fp32();
  strip.a_stride = is_bf16 ? round_up(depth.size(), 16) : a.whole.cols;
  for (int64_t r = 0; is_bf16 && r < strip.rows; ++r)
    widen(first.bf16() + r * a.whole.cols, depth.size(), strips + r * strip.a_stride);
  return strip;
}

// Whether sums can be accumulated in the output itself. A bf16 output is rounded once, after the last block.
bool sums_in_place(const Matmul& matmul) {
  const auto is_fp32 = [](const Tensor& tensor) { return !tensor || tensor.dtype == DType::kFloat32; };
  return is_fp32(matmul.out.whole) && is_fp32(matmul.addend) && is_fp32(matmul.bias);
}

void multiply_block(const Matmul& matmul, Range rows, Range depth, Range cols, bool packs_a,
                    const Scratch& scratch) {
  const auto& [a, b, out, addend, bias] = matmul;
  with_elements(matmul.b.whole, [&]<typename Stored>(const Stored*) {
    pack_panels<Stored>(matmul.b, depth, cols, scratch.block.get());
  });
  const bool is_first = depth.begin == 0;
  const bool is_last = depth.end == cols_of(a);
  const int64_t left = out.cols.begin + cols.begin;
  for (int64_t top = rows.begin; top < rows.end; top += kStripRows) {
    Strip strip = strip_of(a, rows, top, depth, packs_a, scratch.strips.get());
    if (sums_in_place(matmul)) {
      strip.out = row(out.whole, top) + left;
      strip.out_stride = out.whole.cols;
      strip.addend = is_first ? (Elements(addend, top) + left).fp32() : strip.out;
      strip.bias = is_first ? (Elements(bias) + cols.begin).fp32() : nullptr;
      multiply_strip(strip, scratch.block.get(), cols.size());
      continue;
    }
    strip.out_stride = round_up(cols.size(), panel_width());
    strip.out = scratch.sums.get() + (is_first && is_last ? 0 : (top - rows.begin) * strip.out_stride);
    strip.addend = is_first ? nullptr : strip.out;
    for (int64_t t = top; is_last && t < top + strip.rows; ++t) {
      prefetch(Elements(out.whole, t) + left, cols.size());
      if (addend) prefetch(Elements(addend, t) + left, cols.size());
    }
    multiply_strip(strip, scratch.block.get(), strip.out_stride);
    for (int64_t r = 0; is_last && r < strip.rows; ++r) {
      store_sums(strip.out + r * strip.out_stride, Elements(bias) + cols.begin,
                 Elements(addend, top + r) + left, cols.size(), Elements(out.whole, top + r) + left);
    }
  }
}

void multiply_part(const Matmul& matmul, Range rows, Range cols) {
  thread_local const Scratch scratch;
  const int64_t depth = cols_of(matmul.a);
  const int64_t depth_at_once = round_up(even_part(depth, kMostDepth), 16);
  const int64_t depth_blocks = ceil_div(depth, depth_at_once);
  const int64_t widest = kBlockFloats / depth_at_once / kWidestPanel * kWidestPanel;
  const int64_t cols_at_once = round_up(even_part(cols.size(), widest), kWidestPanel);
  const int64_t col_blocks = ceil_div(cols.size(), cols_at_once);
  const bool keeps_sums = depth_blocks > 1 && !sums_in_place(matmul);
  const bool keeps_strips = matmul.a.is_transposed && !keeps_sums;
  const int64_t rows_at_once =
      keeps_sums || keeps_strips ? round_up(even_part(rows.size(), kMostRows), kTallestStrip) : rows.size();
  for (int64_t top = rows.begin; top < rows.end; top += rows_at_once) {
    // Blocks that share what is kept come one after the other.
    for (int64_t index = 0; index < depth_blocks * col_blocks; ++index) {
      const int64_t depth_block = keeps_strips ? index / col_blocks : index % depth_blocks;
      const int64_t col_block = keeps_strips ? index % col_blocks : index / depth_blocks;
      const int64_t left = cols.begin + col_block * cols_at_once;
      multiply_block(matmul, {top, std::min(rows.end, top + rows_at_once)},
                     chunk(depth, depth_at_once, depth_block),
                     {left, std::min(cols.end, left + cols_at_once)},
                     /*packs_a=*/!keeps_strips || col_block == 0, scratch);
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
