#include "worker/engine/comm/host_reduction.h"

namespace tlcoord {
namespace {

template <typename T, Reduction kReduction>
void combine(void* out, const void* a, const void* b, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    const auto x = +static_cast<const T*>(a)[i];
    const auto y = +static_cast<const T*>(b)[i];
    T& result = static_cast<T*>(out)[i];
    if constexpr (kReduction == Reduction::kSum) result = T(x + y);
    if constexpr (kReduction == Reduction::kMax) result = T(x > y ? x : y);
    if constexpr (kReduction == Reduction::kMin) result = T(x < y ? x : y);
    if constexpr (kReduction == Reduction::kProduct) result = T(x * y);
  }
}

}  // namespace

Combine combiner(DType dtype, Reduction reduction) {
  return with_floating_type(dtype, [&]<typename T>(T) -> Combine {
    if (reduction == Reduction::kMax) return combine<T, Reduction::kMax>;
    if (reduction == Reduction::kMin) return combine<T, Reduction::kMin>;
    return reduction == Reduction::kProduct ? combine<T, Reduction::kProduct> : combine<T, Reduction::kSum>;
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
