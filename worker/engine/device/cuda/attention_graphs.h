#pragma once

#include <map>

#include "common/base/attention_tiling.h"
#include "worker/engine/device/cuda/cudnn.h"

namespace tlcoord::cuda {

// How one pass of a problem runs.
struct AttentionPass {
  AttentionProblem problem;
  bool is_backward = false;
  AttentionTiling tiling;

  // A micro-batch with fewer sequences than the tiling's runs them one at a time.
  int64_t sequences_in_call(int64_t sequences) const {
    return sequences >= tiling.sequences ? tiling.sequences : 1;
  }
  GraphShape graph_shape(int64_t sequences, const AttentionTile& tile) const;
};

// The forward pass, then the backward pass if there is one.
std::vector<AttentionPass> passes_of(const AttentionProblem& problem, int64_t scratch_bytes);

using AttentionGraphs = std::map<GraphShape, std::unique_ptr<AttentionGraph>>;

// Every graph that the passes can launch, compiled on several threads. A graph that wants more workspace than
// its tiling allows is a CudnnRefusal.
AttentionGraphs compile_graphs(Cudnn& cudnn, const std::vector<AttentionPass>& passes);

}  // namespace tlcoord::cuda
