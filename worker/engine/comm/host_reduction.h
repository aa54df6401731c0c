#pragma once

#include "worker/engine/comm/communicator.h"

// Reductions on host memory.
namespace tlcoord {

// `out` may be either operand. For a mean this is the sum, which finish_reduction then divides.
void combine(Reduction reduction, const Tensor& out, const Tensor& first, const Tensor& second);
void finish_reduction(const Tensor& combined, Reduction reduction, int members);

// Calls `use` with a value of the dtype's C++ type.
template <typename Use>
auto with_floating_type(DType dtype, Use use) {
  if (dtype == DType::kBFloat16) return use(BFloat16());
  if (dtype == DType::kFloat64) return use(double());
  TL_ASSERT(dtype == DType::kFloat32);
  return use(float());
}

}  // namespace tlcoord
