#pragma once

#include "worker/engine/device/cuda/attention_graphs.h"
#include "worker/engine/device/cuda/attention_view.h"
#include "worker/engine/device/cuda/queue.h"

namespace tlcoord::cuda {

// Attention in bf16 through cuDNN, cut into calls as common/base/attention_tiling.h describes.
class FusedAttention {
 public:
  // Compiles all that `run` needs for these problems, in place of any earlier ones. After a CudnnRefusal it
  // is not prepared.
  void prepare(const std::vector<AttentionProblem>& problems, int64_t scratch_bytes);

  bool is_prepared() const { return !passes_.empty(); }
  // The backward pass if `tensors` has gradients, else the forward one.
  void run(const Queue& queue, const AttentionTensors& tensors);

 private:
  const AttentionPass& pass_for(const AttentionTensors& tensors) const;

  std::unique_ptr<Cudnn> cudnn_;
  std::vector<AttentionPass> passes_;
  AttentionGraphs graphs_;
};

}  // namespace tlcoord::cuda
