// Prints the fp32 GFLOP/s of two cores that do nothing but multiply and add in registers, with the widest
// vectors that the engine's kernels use. No matmul can be faster.

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <iostream>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/bench/peak.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

// Returns the floating-point operations that it did. Twelve independent sums hide an FMA's latency. They
// start from different values and end in `result`, so that the compiler can neither merge nor drop them.
double multiply_and_add(int64_t steps, volatile float& result) {
  const Wide d;
  const auto factor = hn::Set(d, 0.5F);
  const auto run = [&](auto... sums) HWY_ATTR {
    for (int64_t step = 0; step < steps; ++step) ((sums = hn::MulAdd(sums, factor, factor)), ...);
    result = (hn::GetLane(hn::SumOfLanes(d, sums)) + ...);
    return static_cast<double>(2 * steps * lanes() * int64_t{sizeof...(sums)});
  };
  const auto from = [&](int first) HWY_ATTR { return hn::Iota(d, first + 2); };
  return run(from(0), from(1), from(2), from(3), from(4), from(5), from(6), from(7), from(8), from(9),
             from(10), from(11));
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord::cpu {

HWY_EXPORT(multiply_and_add);

double operations_per_second() {
  double operations = 0;
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(2) reduction(+ : operations)
  {
    volatile float result = 0;
    operations += HWY_DYNAMIC_DISPATCH(multiply_and_add)(50'000'000, result);
  }
  return operations / (omp_get_wtime() - start);
}

}  // namespace tlcoord::cpu

int main() {
  double best = 0;
  for (int run = 0; run < 5; ++run) best = std::max(best, tlcoord::cpu::operations_per_second());
  std::cout << best / 1e9 << '\n';
}
#endif
