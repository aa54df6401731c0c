#include "worker/engine/device/cuda/attention_graphs.h"

#include "common/base/host.h"
#include "common/base/parallel.h"
#include "common/base/units.h"
#include "worker/engine/device/cuda/check.h"

namespace tlcoord::cuda {
namespace {

constexpr int kMostCompilingThreads = 16;

// Each shape, with the most workspace that it may take.
std::map<GraphShape, int64_t> shapes_of(const std::vector<AttentionPass>& passes) {
  std::map<GraphShape, int64_t> shapes;
  for (const AttentionPass& pass : passes) {
    const auto& [problem, is_backward, tiling] = pass;
    for (const Range queries : query_blocks(problem.length, tiling.block)) {
      for (const AttentionTile& tile : tiles_of(queries, tiling.block, problem.window)) {
        for (const int64_t sequences : pass.call_sizes()) {
          int64_t& most = shapes.emplace(pass.graph_shape(sequences, tile), INT64_MAX).first->second;
          most = std::min(most, tiling.workspace_bytes);
        }
      }
    }
  }
  return shapes;
}

}  // namespace

GraphShape AttentionPass::graph_shape(int64_t sequences, const AttentionTile& tile) const {
  return {.is_backward = is_backward,
          .is_deterministic = problem.is_deterministic,
          .sequences = sequences,
          .heads = tiling.heads,
          .kv_heads = tiling.heads / problem.group,
          .head_dim = problem.head_dim,
          .queries = tile.queries.size(),
          .keys = tile.keys.size(),
          .is_causal = tile.is_causal,
          .window = tile.window,
          // With one sequence it is never used, and so tiles of several lengths can share a graph.
          .sequence_rows = sequences > 1 ? problem.length : std::max(tile.queries.size(), tile.keys.size()),
          .qkv_stride = (problem.heads + 2 * problem.heads / problem.group) * problem.head_dim,
          .out_stride = problem.heads * problem.head_dim};
}

std::vector<AttentionPass> passes_of(const AttentionProblem& problem, int64_t scratch_bytes) {
  std::vector<AttentionPass> passes = {{problem, false, tile_forward(problem)}};
  if (problem.has_backward) passes.push_back({problem, true, tile_backward(problem, scratch_bytes)});
  TL_ASSERT(passes.back().tiling.bytes() <= scratch_bytes);
  return passes;
}

AttentionGraphs compile_graphs(Cudnn& cudnn, const std::vector<AttentionPass>& passes) {
  const std::map<GraphShape, int64_t> shapes = shapes_of(passes);
  AttentionGraphs graphs;
  for (const auto& [shape, most_bytes] : shapes) graphs[shape] = nullptr;
  int gpu = 0;
  check(cudaGetDevice(&gpu), "name its GPU");
  const auto compile = [&](int64_t index, int /*thread*/) {
    check(cudaSetDevice(gpu), "select the GPU");
    auto& [shape, graph] = *std::next(graphs.begin(), index);
    graph = cudnn.compile(shape);
    if (graph->workspace_bytes() > shapes.at(shape)) {
      throw CudnnRefusal("cuDNN wants a workspace of {}, and the plan has {}",
                         format_size(graph->workspace_bytes()), format_size(shapes.at(shape)));
    }
  };
  for_each_in_parallel(std::ssize(graphs), std::min(usable_cores(), kMostCompilingThreads), compile);
  return graphs;
}

}  // namespace tlcoord::cuda
