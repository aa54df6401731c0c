#include "worker/engine/comm/host_reduction.h"

namespace tlcoord {
namespace {

template <typename T, typename Operation>
void combine_each(const Tensor& out, const Tensor& first, const Tensor& second, Operation operation) {
  T* const results = reinterpret_cast<T*>(out.data);
  const T* const x = reinterpret_cast<const T*>(first.data);
  const T* const y = reinterpret_cast<const T*>(second.data);
  const int64_t count = out.elements();
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) results[i] = T(operation(+x[i], +y[i]));
}

}  // namespace

void combine(Reduction reduction, const Tensor& out, const Tensor& first, const Tensor& second) {
  with_floating_type(out.dtype, [&]<typename T>(T) {
    const auto with = [&](auto operation) { combine_each<T>(out, first, second, operation); };
    if (reduction == Reduction::kMax) return with([](auto x, auto y) { return x > y ? x : y; });
    if (reduction == Reduction::kMin) return with([](auto x, auto y) { return x < y ? x : y; });
    return reduction == Reduction::kProduct ? with(std::multiplies<>()) : with(std::plus<>());
  });
}

void finish_reduction(const Tensor& combined, Reduction reduction, int members) {
  if (reduction != Reduction::kMean) return;
  with_floating_type(combined.dtype, [&]<typename T>(T) {
    T* values = reinterpret_cast<T*>(combined.data);
    for (int64_t i = 0; i < combined.elements(); ++i) values[i] = T(+values[i] / members);
  });
}

}  // namespace tlcoord
