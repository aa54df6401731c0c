#pragma once

#include <array>
#include <map>

#include "common/base/attention_tiling.h"
#include "worker/engine/device/cuda/cudnn.h"

namespace tlcoord::cuda {

// How one pass of a problem runs.
struct AttentionPass {
  AttentionProblem problem;
  bool is_backward = false;
  AttentionTiling tiling;

  // The numbers of sequences that a call can have, descending. Micro-batches may be smaller than the largest,
  // and each size is compiled for.
  std::array<int64_t, 3> call_sizes() const { return {tiling.sequences, ceil_div(tiling.sequences, 4), 1}; }
  GraphShape graph_shape(int64_t sequences, const AttentionTile& tile) const;
};

// The forward pass, then the backward pass if there is one.
std::vector<AttentionPass> passes_of(const AttentionProblem& problem, int64_t scratch_bytes);

using AttentionGraphs = std::map<GraphShape, std::unique_ptr<AttentionGraph>>;

// Every graph that the passes can launch, compiled on several threads. A graph that wants more workspace than
// its tiling allows is a CudnnRefusal.
AttentionGraphs compile_graphs(Cudnn& cudnn, const std::vector<AttentionPass>& passes);

}  // namespace tlcoord::cuda
