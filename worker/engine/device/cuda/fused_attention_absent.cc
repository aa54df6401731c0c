// Takes fused_attention.cc's place in a build without cuDNN.

#include "worker/engine/device/cuda/fused_attention.h"

namespace tlcoord::cuda {

struct FusedAttention::Library {};

FusedAttention::FusedAttention() = default;
FusedAttention::~FusedAttention() = default;

std::string FusedAttention::run(const Queue& /*queue*/, const AttentionTensors& /*tensors*/) {
  return "tlcoord was built without cuDNN";
}

}  // namespace tlcoord::cuda
