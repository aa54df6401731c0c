#include <array>
#include <cmath>
#include <numeric>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/row_kernels.h"
#include "worker/engine/device/cpu/work.h"

namespace tlcoord {

using cpu::row;

void CpuOptimizerKernels::add_squares(Tensor x, Tensor total) {
  constexpr int64_t kParts = 64;
  constexpr int64_t kRun = 1024;  // short enough to sum in float
  std::array<double, kParts> sums{};
  const int64_t part_size = std::max(cpu::kElementsPerTask, ceil_div(x.elements(), kParts));
  cpu::for_each_chunk(x.elements(), part_size, [&](Range part) {
    double sum = 0;
    for (int64_t at = part.begin; at < part.end; at += kRun)
      sum += cpu::dot_product(row(x) + at, row(x) + at, std::min(kRun, part.end - at));
    sums[part.begin / part_size] = sum;
  });
  *row<double>(total) += std::accumulate(sums.begin(), sums.end(), 0.0);
}

void CpuOptimizerKernels::adamw(const AdamWState& state, const AdamWStep& step) {
  const double tokens = std::max(1.0, *row<double>(step.token_count));
  const double norm = std::sqrt(*row<double>(step.gradient_squares)) / tokens;
  const double clip =
      step.max_gradient_norm > 0 ? std::min(1.0, step.max_gradient_norm / (norm + 1e-6)) : 1.0;
  const AdamWFactors factors(step);
  cpu::for_each_chunk(state.weight.elements(), cpu::kElementsPerTask, [&](Range part) {
    const int64_t at = part.begin;
    cpu::adamw(factors, static_cast<float>(clip / tokens), part.size(), row(state.weight) + at,
               row(state.gradient) + at, row(state.first_moment) + at, row(state.second_moment) + at,
               cpu::Elements(state.working_copy) + at);
  });
}

}  // namespace tlcoord
