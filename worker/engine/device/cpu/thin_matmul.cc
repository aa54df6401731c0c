#include "worker/engine/device/cpu/thin_matmul.h"

#include <hwy/cache_control.h>

#include <array>

#include "worker/engine/device/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/thin_matmul.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

// Twelve sums and their operands fill sixteen registers.
constexpr int64_t kWeightRows = 4;
constexpr int64_t kInputRows = 3;

using Sums = std::array<std::array<float, kWeightRows>, kInputRows>;

// The weights that come next, which are fetched a little with each step while these are in use.
struct Lookahead {
  const std::byte* next;
  int64_t bytes_a_step;
};

// Of kRows rows of x with four of the weights, over the whole vectors of `depth`.
template <int kRows, typename Stored>
HWY_NOINLINE void dots(const float* x, std::array<const Stored*, kWeightRows> w, int64_t depth,
                       Lookahead& ahead, Sums& sums) {
  const Wide d;
  auto a0 = hn::Zero(d), a1 = a0, a2 = a0, a3 = a0, b0 = a0, b1 = a0, b2 = a0, b3 = a0, c0 = a0, c1 = a0,
       c2 = a0, c3 = a0;
  const std::byte* next = ahead.next;
  for (int64_t i = 0; i + lanes() <= depth; i += lanes(), next += ahead.bytes_a_step) {
    for (int64_t line = 0; line < ahead.bytes_a_step; line += 64) hwy::Prefetch(next + line);
    const auto xa = hn::LoadU(d, x + i);
    const auto xb = kRows > 1 ? hn::LoadU(d, x + depth + i) : xa;
    const auto xc = kRows > 2 ? hn::LoadU(d, x + 2 * depth + i) : xa;
    const auto add = [&](const Stored* weights, auto& a, auto& b, auto& c) HWY_ATTR {
      const auto weight = load_wide(d, weights + i);
      a = hn::MulAdd(weight, xa, a);
      if (kRows > 1) b = hn::MulAdd(weight, xb, b);
      if (kRows > 2) c = hn::MulAdd(weight, xc, c);
    };
    add(w[0], a0, b0, c0);
    add(w[1], a1, b1, c1);
    add(w[2], a2, b2, c2);
    add(w[3], a3, b3, c3);
  }
  ahead.next = next;
  const auto total = [&](auto sum) HWY_ATTR { return hn::GetLane(hn::SumOfLanes(d, sum)); };
  sums[0] = {total(a0), total(a1), total(a2), total(a3)};
  if (kRows > 1) sums[1] = {total(b0), total(b1), total(b2), total(b3)};
  if (kRows > 2) sums[2] = {total(c0), total(c1), total(c2), total(c3)};
}

template <typename Stored>
void multiply(Tensor x, const Stored* weight, Range cols, bool accumulate, Tensor y) {
  const int64_t depth = x.cols;
  const int64_t bytes_a_step =
      int64_t{sizeof(Stored)} * ceil_div(kWeightRows * lanes(), ceil_div(x.rows, kInputRows));
  for (int64_t col = cols.begin; col < cols.end; col += kWeightRows) {
    std::array<const Stored*, kWeightRows> w;
    for (int64_t j = 0; j < kWeightRows; ++j) w[j] = weight + std::min(col + j, cols.end - 1) * depth;
    Lookahead ahead{reinterpret_cast<const std::byte*>(w.back() + depth), bytes_a_step};
    for (int64_t top = 0; top < x.rows; top += kInputRows) {
      const int64_t rows = std::min(kInputRows, x.rows - top);
      Sums sums;
      (rows == 1   ? dots<1, Stored>
       : rows == 2 ? dots<2, Stored>
                   : dots<3, Stored>)(row(x, top), w, depth, ahead, sums);
      for (int64_t r = 0; r < rows; ++r) {
        float* out = row(y, top + r) + col;
        for (int64_t j = 0; j < std::min(kWeightRows, cols.end - col); ++j) {
          for (int64_t i = depth - depth % lanes(); i < depth; ++i)
            sums[r][j] += row(x, top + r)[i] * w[j][i];
          out[j] = accumulate ? out[j] + sums[r][j] : sums[r][j];
        }
      }
    }
  }
}

void thin_matmul(Tensor x, Tensor weight, Range cols, bool accumulate, Tensor y) {
  with_elements(weight, [&](const auto* elements) { multiply(x, elements, cols, accumulate, y); });
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord::cpu {

HWY_EXPORT(thin_matmul);

void thin_matmul(Tensor x, Tensor weight, Range cols, bool accumulate, Tensor y) {
  HWY_DYNAMIC_DISPATCH(thin_matmul)(x, weight, cols, accumulate, y);
}

}  // namespace tlcoord::cpu
#endif
