// Rows that fill a panel go through the matmuls' inner loop with the roles swapped: the weights are the
// strips, and x is the packed operand. The remaining rows take dot products with the weights.

#include "worker/engine/device/cpu/thin_matmul.h"

#include <hwy/cache_control.h>

#include <array>
#include <type_traits>

#include "worker/engine/device/cpu/transpose.h"
#include "worker/engine/device/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/thin_matmul.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

// Twelve sums and their operands fill sixteen registers.
constexpr int64_t kWeightRows = 4;
constexpr int64_t kInputRows = 3;

constexpr int64_t kWidenedDepth = 768;  // at most, so that a widened strip stays in the L1 cache

using Sums = std::array<std::array<float, kWeightRows>, kInputRows>;

// The first rows of x, which are packed into panels. A last panel that is three quarters full counts too.
int64_t rows_in_panels(int64_t rows) {
  return std::min(rows, (rows + panel_width() / 4) / panel_width() * panel_width());
}

// Whether x and the weights are read in place as pairs of bf16 values, which needs an even depth.
bool reads_pairs(const Tensor& x, const Tensor& weight) {
  return multiplies_in_pairs(x, weight) && x.cols % 2 == 0;
}

// Panels are filled up with zeros, and cut along their depth into blocks. The other rows follow as they are.
void pack_thin_input(StridedRows x, int64_t rows, float* packed) {
  const int64_t depth = x.stride;
  const auto copy = [](Elements from, int64_t n, float* to) HWY_ATTR {
    with_type(from, [&](const auto* values) HWY_ATTR { widen(values, n, to); });
  };
  const int64_t in_panels = rows_in_panels(rows);
  const int64_t padded = round_up(in_panels, panel_width());
  const int64_t depth_at_once = even_part(depth, kWidenedDepth);
  if (in_panels < padded) std::fill_n(packed, padded * depth, 0.0F);
  std::array<float, 4 * kWidenedDepth> wide;  // NOLINT(*-member-init)
  for (int64_t begin = 0; begin < depth; begin += depth_at_once) {
    const int64_t size = std::min(depth_at_once, depth - begin);
    const int64_t at_once = std::min<int64_t>(4, panel_width());
    for (int64_t top = 0; top < in_panels; top += at_once) {
      const int64_t count = std::min(at_once, in_panels - top);
      for (int64_t r = 0; r < count; ++r) copy(x[top + r] + begin, size, &wide[r * size]);
      float* panel = packed + begin * padded + (top - top % panel_width()) * size;
      transpose(wide.data(), size, count, size, panel + top % panel_width(), panel_width());
    }
  }
  copy(x[in_panels], (rows - in_panels) * depth, packed + padded * depth);
}

// sums[weight row, row of x] for up to kStripRows rows of weights, where `padded` rows of x are in panels.
template <typename Stored>
void multiply_by_panels(const Stored* weights, int64_t count, const ThinInput& x, int64_t padded,
                        float* sums) {
  const int64_t depth = x.depth();
  const int64_t depth_at_once = even_part(depth, kWidenedDepth);
  HWY_ALIGN std::array<float, kStripRows * kWidenedDepth> wide;  // NOLINT(*-member-init)
  for (int64_t begin = 0; begin < depth; begin += depth_at_once) {
    Strip strip{.has_pairs = x.has_pairs(),
                .rows = count,
                .depth = std::min(depth_at_once, depth - begin),
                .out = {sums, padded},
                .addend = {begin == 0 ? nullptr : sums, padded}};
    strip.ahead = {reinterpret_cast<const std::byte*>(weights + kStripRows * (depth + begin)),
                   ceil_div(kStripRows * int64_t{sizeof(Stored)}, padded / panel_width())};
    if constexpr (std::is_same_v<Stored, float>) {
      strip.a = weights + begin;
      strip.a_stride = depth;
    } else {
      strip.a = wide.data();
      strip.a_stride = round_up(strip.depth, 16);
      for (int64_t r = 0; r < count; ++r)
        widen(weights + r * depth + begin, strip.depth, &wide[r * strip.a_stride]);
    }
    multiply_strip(strip, x.values() + begin * padded, padded);
  }
}

// Of kRows rows of x with four of the weights, over the whole vectors of `depth`.
template <int kRows, bool kPairs, typename Stored>
HWY_NOINLINE void dots(const float* x, std::array<const Stored*, kWeightRows> w, int64_t depth,
                       Lookahead& ahead, Sums& sums) {
  const Wide d;
  auto a0 = hn::Zero(d), a1 = a0, a2 = a0, a3 = a0, b0 = a0, b1 = a0, b2 = a0, b3 = a0, c0 = a0, c1 = a0,
       c2 = a0, c3 = a0;
  const std::byte* next = ahead.first;
  for (int64_t i = 0; i + lanes() <= depth; i += lanes(), next += ahead.bytes_a_step) {
    for (int64_t line = 0; line < ahead.bytes_a_step; line += 64) hwy::Prefetch(next + line);
    const auto xa = hn::LoadU(d, x + i);
    const auto xb = kRows > 1 ? hn::LoadU(d, x + depth + i) : xa;
    const auto xc = kRows > 2 ? hn::LoadU(d, x + 2 * depth + i) : xa;
    const auto add = [&](const Stored* weights, auto& a, auto& b, auto& c) HWY_ATTR {
      const auto weight = load_wide(d, weights + i);
      a = multiply_add<kPairs>(weight, xa, a);
      if (kRows > 1) b = multiply_add<kPairs>(weight, xb, b);
      if (kRows > 2) c = multiply_add<kPairs>(weight, xc, c);
    };
    add(w[0], a0, b0, c0);
    add(w[1], a1, b1, c1);
    add(w[2], a2, b2, c2);
    add(w[3], a3, b3, c3);
  }
  ahead.first = next;
  const auto total = [&](auto sum) HWY_ATTR { return hn::GetLane(hn::SumOfLanes(d, sum)); };
  sums[0] = {total(a0), total(a1), total(a2), total(a3)};
  if (kRows > 1) sums[1] = {total(b0), total(b1), total(b2), total(b3)};
  if (kRows > 2) sums[2] = {total(c0), total(c1), total(c2), total(c3)};
}

// out[row of x, weight row], whose rows lie kThinColumns apart
template <bool kPairs, typename Stored>
void multiply_by_rows(const Stored* weights, int64_t count, const float* x, int64_t rows, int64_t depth,
                      float* out) {
  const int64_t bytes_a_step =
      int64_t{sizeof(Stored)} * ceil_div(kWeightRows * lanes(), ceil_div(rows, kInputRows));
  constexpr std::array kByRows{dots<1, kPairs, Stored>, dots<2, kPairs, Stored>, dots<3, kPairs, Stored>};
  for (int64_t col = 0; col < count; col += kWeightRows) {
    std::array<const Stored*, kWeightRows> w;
    for (int64_t j = 0; j < kWeightRows; ++j) w[j] = weights + std::min(col + j, count - 1) * depth;
    Lookahead ahead{reinterpret_cast<const std::byte*>(w.back() + depth), bytes_a_step};
    for (int64_t top = 0; top < rows; top += kInputRows) {
      const int64_t some = std::min(kInputRows, rows - top);
      Sums sums;
      kByRows[some - 1](x + top * depth, w, depth, ahead, sums);
      for (int64_t r = 0; r < some; ++r) {
        for (int64_t i = depth - depth % lanes(); i < depth; ++i) {
          const Single d;
          const auto word = hn::LoadU(d, x + (top + r) * depth + i);
          for (int64_t j = 0; j < kWeightRows; ++j)
            sums[r][j] =
                hn::GetLane(multiply_add<kPairs>(word, load_wide(d, w[j] + i), hn::Set(d, sums[r][j])));
        }
        std::ranges::copy(sums[r], out + (top + r) * kThinColumns + col);
      }
    }
  }
}

// out[row of x, weight row] for up to kThinColumns rows of weights
template <bool kPairs, typename Stored>
void multiply_thin(const Stored* weights, int64_t count, const ThinInput& x, float* out) {
  const int64_t in_panels = rows_in_panels(x.rows());
  const int64_t padded = round_up(in_panels, panel_width());
  if (in_panels > 0) {
    std::array<float, kThinColumns * kMostThinRows> sums;  // NOLINT(*-member-init)
    for (int64_t top = 0; top < count; top += kStripRows)
      multiply_by_panels(weights + top * x.depth(), std::min(kStripRows, count - top), x, padded,
                         &sums[top * padded]);
    transpose(sums.data(), padded, count, in_panels, out, kThinColumns);
  }
  if (in_panels < x.rows()) {
    multiply_by_rows<kPairs>(weights, count, x.values() + padded * x.depth(), x.rows() - in_panels, x.depth(),
                             out + in_panels * kThinColumns);
  }
}

void thin_matmul(const ThinInput& x, Tensor weight, Tensor bias, Tensor residual, Range cols, Tensor y) {
  std::array<float, kMostThinRows * kThinColumns> sums;  // NOLINT(*-member-init)
  for (int64_t left = cols.begin; left < cols.end; left += kThinColumns) {
    const int64_t count = std::min(kThinColumns, cols.end - left);
    if (x.has_pairs()) {
      const auto* words = reinterpret_cast<const float*>(weight.data);
      multiply_thin<kTargetHasPairs>(words + left * x.depth(), count, x, sums.data());
    } else {
      with_elements(weight, [&](const auto* weights) {
        multiply_thin<false>(weights + left * x.depth(), count, x, sums.data());
      });
    }
    for (int64_t t = 0; t < x.rows(); ++t)
      store_sums(&sums[t * kThinColumns], Elements(bias) + left, Elements(residual, t) + left, count,
                 Elements(y, t) + left);
  }
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord::cpu {

HWY_EXPORT(reads_pairs);
HWY_EXPORT(pack_thin_input);
HWY_EXPORT(thin_matmul);

void ThinInput::pack(Tensor x, const Tensor& weight) {
  static_assert(kMostThinRows % kWidestPanel == 0);
  TL_ASSERT(x.rows <= kMostThinRows);
  rows_ = x.rows;
  has_pairs_ = HWY_DYNAMIC_DISPATCH(reads_pairs)(x, weight);
  const auto is_aligned = [](const Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data) % sizeof(float) == 0;
  };
  TL_ASSERT(!has_pairs_ || (is_aligned(x) && is_aligned(weight)));
  depth_ = has_pairs_ ? x.cols / 2 : x.cols;
  values_ = aligned_floats(memory_, round_up(rows_, kWidestPanel) * depth_);
  const Elements first = has_pairs_ ? Elements(reinterpret_cast<float*>(x.data)) : Elements(x);
  HWY_DYNAMIC_DISPATCH(pack_thin_input)({first, depth_}, rows_, values_);
}

void thin_matmul(const ThinInput& x, Tensor weight, Tensor bias, Tensor residual, Range cols, Tensor y) {
  HWY_DYNAMIC_DISPATCH(thin_matmul)(x, weight, bias, residual, cols, y);
}

}  // namespace tlcoord::cpu
#endif
