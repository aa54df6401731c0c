// A block of b is packed into panels two vectors wide, and stays in the second-level cache. Strips of a pass
// by it one at a time, and stay in the first. Operands of 16 bits are widened or paired as they are packed.

#include "worker/engine/device/cpu/matmul.h"

#include <hwy/aligned_allocator.h>

#include <type_traits>
#include <utility>

#include "worker/engine/device/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

constexpr int64_t kBlockFloats = (kIsRoomy ? 128 : 48) << 10;
static_assert(kBlockFloats <= kMostKeptFloats);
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

// The strip of a that begins at row `top` of `rows`, without its output. It is read in place if its rows
// already consist of words.
template <typename Words>
Strip strip_of(const MatrixView& a, Range rows, int64_t top, Range depth, Packed packed) {
  using Stored = typename Words::Stored;
  float* const strips = packed.values;
  Strip strip{.is_packed = a.is_transposed,
              .has_pairs = std::is_same_v<Words, Paired>,
              .rows = std::min(kStripRows, rows.end - top),
              .depth = words_in<Words>(depth.size())};
  if (a.is_transposed) {
    const int64_t place = top - rows.begin;
    if (!packed.is_ready && place % kRowsPackedAtOnce == 0) {
      pack_strips<Words>(a, {top, std::min(rows.end, top + kRowsPackedAtOnce)}, depth,
                         strips + place * strip.depth);
    }
    strip.a = strips + (place - place % kTallestStrip) * strip.depth + place % kTallestStrip;
    return strip;
  }
  const Stored* first = row<Stored>(a.whole, top) + a.cols.begin + depth.begin;
  const int64_t stride = a.whole.cols;
  if (is_made_of_words<Words>(first, depth.size(), stride)) {
    strip.a = reinterpret_cast<const float*>(first);
    strip.a_stride = stride / Words::kValuesInAWord;
    return strip;
  }
  strip.a = strips;
  strip.a_stride = round_up(strip.depth, 16);
  for (int64_t r = 0; r < strip.rows; ++r) {
    prefetch(first + (r + kStripRows) * stride, depth.size());
    Words::pack_run(first + r * stride, depth.size(), strips + r * strip.a_stride);
  }
  return strip;
}

void multiply_block(const Matmul& matmul, Range rows, Range depth, Range cols, Packed strips, Packed panels,
                    float* partial_sums) {
  const auto& [a, b, out, addend, bias] = matmul;
  const bool has_pairs = multiplies_in_pairs(a.whole, b.whole);
  auto take_strip =
      a.whole.dtype == DType::kBFloat16 ? strip_of<Widened<BFloat16>> : strip_of<Widened<float>>;
  auto pack_b = pack_panels<Paired>;
  if (has_pairs) {
    take_strip = strip_of<Paired>;
  } else {
    with_elements(b.whole, [&]<typename Stored>(const Stored*) { pack_b = pack_panels<Widened<Stored>>; });
  }
  if (!panels.is_ready) pack_b(b, depth, cols, panels.values);
  const bool is_first = depth.begin == 0;
  const bool is_last = depth.end == cols_of(a);
  const StridedRows target = rows_in(out.whole).from(rows.begin, out.cols.begin + cols.begin);
  // A bf16 output is rounded once, after the last block of the depth.
  const StridedRows sums =
      target.first.is_bf16() ? StridedRows{partial_sums, round_up(cols.size(), 16)} : target;
  const StridedRows from = is_first ? rows_in(addend).from(rows.begin, out.cols.begin + cols.begin) : sums;
  const StridedRows to = is_last ? target : sums;
  for (int64_t top = rows.begin; top < rows.end; top += kStripRows) {
    Strip strip = take_strip(a, rows, top, depth, strips);
    strip.out = to.from(top - rows.begin, 0);
    strip.addend = from.from(top - rows.begin, 0);
    strip.bias = is_first ? Elements(bias) + cols.begin : Elements();
    multiply_strip(strip, panels.values, cols.size());
  }
}

int64_t values_in_a_word(const Matmul& matmul) {
  return multiplies_in_pairs(matmul.a.whole, matmul.b.whole) ? 2 : 1;
}

int64_t depth_in_words(const Matmul& matmul) { return ceil_div(cols_of(matmul.a), values_in_a_word(matmul)); }

// How a part is cut into blocks that fit the caches.
struct Blocking {
  Blocking(const Matmul& matmul, Range rows, Range cols)
      : words_at_once(round_up(even_part(HWY_NAMESPACE::depth_in_words(matmul), kMostDepth), 16)),
        depth_at_once(words_at_once * values_in_a_word(matmul)),
        depth_blocks(ceil_div(cols_of(matmul.a), depth_at_once)) {
    const int64_t widest = kBlockFloats / words_at_once / kWidestPanel * kWidestPanel;
    cols_at_once = round_up(even_part(cols.size(), widest), kWidestPanel);
    col_blocks = ceil_div(cols.size(), cols_at_once);
    const bool has_partial_sums = depth_blocks > 1 && matmul.out.whole.dtype == DType::kBFloat16;
    reuses_strips = matmul.a.is_transposed && !has_partial_sums;
    rows_at_once = rows.size();
    if (has_partial_sums || reuses_strips)
      rows_at_once = round_up(even_part(rows.size(), kMostRows), kTallestStrip);
  }

  int64_t words_at_once;  // along the depth
  int64_t depth_at_once;  // the values in those words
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
  const int64_t block_floats = cut.words_at_once * cut.cols_at_once;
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
        strips.values += depth_block * cut.rows_at_once * cut.words_at_once;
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

HWY_EXPORT(depth_in_words);
HWY_EXPORT(multiply_part);

int64_t depth_in_words(const Matmul& matmul) { return HWY_DYNAMIC_DISPATCH(depth_in_words)(matmul); }

void multiply_part(const Matmul& matmul, Range rows, Range cols, SharedOperand shared) {
  HWY_DYNAMIC_DISPATCH(multiply_part)(matmul, rows, cols, shared);
}

}  // namespace tlcoord::cpu
#endif
