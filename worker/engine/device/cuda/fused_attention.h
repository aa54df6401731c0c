#pragma once

#include <memory>
#include <string>

#include "worker/engine/device/cuda/attention_view.h"
#include "worker/engine/device/cuda/queue.h"

namespace tlcoord::cuda {

// Attention in bf16 through cuDNN, in its deterministic form.
class FusedAttention {
 public:
  FusedAttention();
  ~FusedAttention();

  // Runs the backward pass if `tensors` has gradients, else the forward one. Returns why it cannot, or "".
  std::string run(const Queue& queue, const AttentionTensors& tensors);

 private:
  struct Library;
  std::unique_ptr<Library> library_;
};

}  // namespace tlcoord::cuda
