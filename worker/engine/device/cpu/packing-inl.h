// Copies a block of a matmul's operand into the order that the inner loop reads. `Words` is Widened or
// Paired. Highway includes this once for each SIMD target, hence the toggled guard.
#if defined(TLCOORD_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TLCOORD_PACKING_INL_H
#undef TLCOORD_PACKING_INL_H
#else
#define TLCOORD_PACKING_INL_H
#endif

#include <array>

#include "worker/engine/device/cpu/strip-inl.h"
#include "worker/engine/device/cpu/transpose.h"
#include "worker/engine/device/cpu/work.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

constexpr int64_t kMostDepth = 384;  // of a block, in words

// Up to one panel of a transposed b. Rows that are not words yet are converted four at a time, within the
// first-level cache.
template <typename Words>
void pack_transposed_panel(const typename Words::Stored* from, int64_t stride, int64_t cols, int64_t depth,
                           float* panel) {
  const int64_t words = words_in<Words>(depth);
  if (is_made_of_words<Words>(from, depth, stride)) {
    transpose(reinterpret_cast<const float*>(from), stride / Words::kValuesInAWord, cols, words, panel,
              panel_width());
    return;
  }
  constexpr int64_t kAtOnce = 4;
  std::array<float, kAtOnce * kMostDepth> rows;  // NOLINT(*-member-init)
  for (int64_t col = 0; col < cols; col += kAtOnce) {
    const int64_t count = std::min(kAtOnce, cols - col);
    for (int64_t k = 0; k < count; ++k) {
      prefetch(from + (col + k + kAtOnce) * stride, depth);
      Words::pack_run(from + (col + k) * stride, depth, &rows[k * words]);
    }
    transpose(rows.data(), words, count, words, panel + col, panel_width());
  }
}

// Cuts `cols` columns of a matrix with `depth` rows into groups of `width`, each laid out as [words, width].
// The last group is filled up with zeros. `width` is a whole number of D's vectors.
template <typename Words, typename D>
HWY_INLINE void pack_columns(D d, const typename Words::Stored* first, int64_t stride, int64_t depth,
                             int64_t cols, int64_t width, float* groups) {
  constexpr int64_t kAtOnce = 8;  // rows of words, since groups may lie a power of two apart
  const int64_t words = words_in<Words>(depth);
  const int64_t word_stride = Words::kValuesInAWord * stride;
  const int64_t whole = cols - cols % width;
  if (whole < cols) std::fill_n(groups + whole * words, width * words, 0.0F);
  for (int64_t top = 0; top < words; top += kAtOnce) {
    const int64_t bottom = std::min(words, top + kAtOnce);
    const auto copy = [&](auto tag, int64_t k, int64_t col, int64_t i) HWY_ATTR {
      const int64_t rows_left = depth - k * Words::kValuesInAWord;
      hn::StoreU(Words::load_across(tag, first + k * word_stride + col + i, stride, rows_left), tag,
                 groups + col * words + k * width + i);
    };
    for (int64_t col = 0; col < whole; col += width) {
      for (int64_t k = top; k < bottom; ++k) {
        for (int64_t r = 0; r < Words::kValuesInAWord; ++r)
          hwy::Prefetch(first + (k + kAtOnce) * word_stride + r * stride + col);
#pragma GCC unroll 3
        for (int64_t i = 0; i < width; i += hn::Lanes(d)) copy(d, k, col, i);
      }
    }
    for (int64_t k = top; k < bottom; ++k)
      for_each_vector(cols - whole, [&](auto tag, int64_t i) HWY_ATTR { copy(tag, k, whole, i); });
  }
}

// The last panel is filled up with zeros.
template <typename Words>
void pack_panels(const MatrixView& b, Range depth, Range cols, float* block) {
  const auto* first = row<typename Words::Stored>(b.whole) + b.cols.begin;
  const int64_t stride = b.whole.cols;
  const int64_t width = panel_width();
  if (!b.is_transposed) {
    return pack_columns<Words>(Wide(), first + depth.begin * stride + cols.begin, stride, depth.size(),
                               cols.size(), width, block);
  }
  const int64_t words = words_in<Words>(depth.size());
  for (int64_t col = 0; col < cols.size(); col += width) {
    const int64_t count = std::min(width, cols.size() - col);
    if (count < width) std::fill_n(block + col * words, width * words, 0.0F);
    pack_transposed_panel<Words>(first + (cols.begin + col) * stride + depth.begin, stride, count,
                                 depth.size(), block + col * words);
  }
}

// Of a transposed a, whose values for one row lie a whole stored row apart.
template <typename Words>
void pack_strips(const MatrixView& a, Range rows, Range depth, float* strips) {
  const auto* first = row<typename Words::Stored>(a.whole, depth.begin) + a.cols.begin + rows.begin;
  pack_columns<Words>(hn::CappedTag<float, 4>(), first, a.whole.cols, depth.size(), rows.size(),
                      kTallestStrip, strips);
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
