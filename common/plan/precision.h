#pragma once

#include "common/base/dtype.h"
#include "proto/plan.pb.h"

namespace tlcoord {

inline bool is_on_gpus(const v1::Plan& plan) { return plan.device() == v1::DEVICE_CUDA; }

// Of activations, and of the weights as products read them. All that is summed over a step stays fp32.
inline DType working_dtype(const v1::Plan& plan) {
  return plan.precision() == v1::PRECISION_BF16 ? DType::kBFloat16 : DType::kFloat32;
}

inline const char* precision_name(const v1::Plan& plan) {
  return plan.precision() == v1::PRECISION_BF16 ? "bf16" : "fp32";
}

}  // namespace tlcoord
