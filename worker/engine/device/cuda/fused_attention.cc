#include "worker/engine/device/cuda/fused_attention.h"

#include "worker/engine/device/cuda/check.h"
#include "worker/engine/device/cuda/kernels/kernels.h"

namespace tlcoord::cuda {
namespace {

// The cuDNN calls for some heads of some sequences.
class HeadGroup {
 public:
  HeadGroup(const Queue& queue, const AttentionGraphs& graphs, const AttentionPass& pass,
            const AttentionTensors& tensors, Range sequences, int64_t first_head)
      : queue_(queue),
        graphs_(graphs),
        pass_(pass),
        t_(tensors),
        sequences_(sequences),
        first_head_(first_head) {}

  void run() {
    const int64_t length = pass_.problem.length;
    if (pass_.tiling.block < length) return backward_in_tiles();
    const AttentionTile whole = tiles_of({0, length}, length, pass_.problem.window).front();
    launch(queue_, whole, t_.log_sum_exp_of(sequences_.begin, first_head_));
  }

 private:
  // cuDNN writes each tile's terms to their places in d_qkv. They are added to fp32 sums from there, and the
  // sums replace them at the end.
  void backward_in_tiles() {
    const Range all{0, pass_.problem.length};
    const int64_t heads = pass_.tiling.heads;
    Queue for_sequence = queue_;
    const Tensor d_k = take_sums(for_sequence, all, heads / t_.shape.group);
    const Tensor d_v = take_sums(for_sequence, all, heads / t_.shape.group);
    for (const Range queries : query_blocks(all.size(), pass_.tiling.block)) {
      Queue queue = for_sequence;
      const Tensor d_q = take_sums(queue, queries, heads);
      const Tensor log_sum_exp = queue.take(DType::kFloat32, heads, queries.size());
      auto* of_sequence = reinterpret_cast<std::byte*>(t_.log_sum_exp_of(sequences_.begin, first_head_));
      copy_columns(queue, {of_sequence, DType::kFloat32, heads, all.size()}, queries, log_sum_exp, 0);
      for (const AttentionTile& tile : tiles_of(queries, pass_.tiling.block, pass_.problem.window)) {
        launch(queue, tile, log_sum_exp.data);
        add_strided_rows(queue, at(t_.d_qkv, queries, kQueries), t_.d_qkv.cols, d_q);
        add_strided_rows(queue, at(t_.d_qkv, tile.keys, kKeys), t_.d_qkv.cols, d_k.row_range(tile.keys));
        add_strided_rows(queue, at(t_.d_qkv, tile.keys, kValues), t_.d_qkv.cols, d_v.row_range(tile.keys));
      }
      copy_rows(queue, d_q, at(t_.d_qkv, queries, kQueries), t_.d_qkv.cols);
    }
    copy_rows(queue_, d_k, at(t_.d_qkv, all, kKeys), t_.d_qkv.cols);
    copy_rows(queue_, d_v, at(t_.d_qkv, all, kValues), t_.d_qkv.cols);
  }

  // Zeroed, with a row for each of `positions`.
  Tensor take_sums(Queue& queue, Range positions, int64_t heads) const {
    const Tensor sums = queue.take(DType::kFloat32, positions.size(), heads * t_.head_width());
    check(cudaMemsetAsync(sums.data, 0, sums.bytes(), queue.stream), "clear memory");
    return sums;
  }

  // Only the address of the first head, at the first of `positions`.
  Tensor at(const Tensor& tensor, Range positions, AttentionPart part = kQueries) const {
    const int64_t row_bytes = tensor.cols * size_of(tensor.dtype);
    return {t_.head_in(tensor, sequences_.begin, first_head_, part) + positions.begin * row_bytes,
            tensor.dtype};
  }

  void launch(const Queue& queue, const AttentionTile& tile, void* log_sum_exp) const {
    GraphArguments arguments{.q = at(t_.qkv, tile.queries, kQueries).data,
                             .k = at(t_.qkv, tile.keys, kKeys).data,
                             .v = at(t_.qkv, tile.keys, kValues).data,
                             .out = at(t_.out, tile.queries).data,
                             .log_sum_exp = log_sum_exp,
                             .scale = t_.shape.scale,
                             .workspace = queue.scratch.data};
    if (pass_.is_backward) {
      arguments.d_out = at(t_.d_out, tile.queries).data;
      arguments.d_q = at(t_.d_qkv, tile.queries, kQueries).data;
      arguments.d_k = at(t_.d_qkv, tile.keys, kKeys).data;
      arguments.d_v = at(t_.d_qkv, tile.keys, kValues).data;
    }
    AttentionGraph& graph = *graphs_.at(pass_.graph_shape(sequences_.size(), tile));
    TL_ASSERT(graph.workspace_bytes() <= queue.scratch.bytes());
    graph.launch(arguments, queue.stream);
  }

  Queue queue_;
  const AttentionGraphs& graphs_;
  const AttentionPass& pass_;
  const AttentionTensors& t_;
  Range sequences_;
  int64_t first_head_;
};

}  // namespace

void FusedAttention::prepare(const std::vector<AttentionProblem>& problems, int64_t scratch_bytes) {
  passes_.clear();
  if (!cudnn_) cudnn_ = open_cudnn();
  std::vector<AttentionPass> passes;
  for (const AttentionProblem& problem : problems)
    std::ranges::copy(passes_of(problem, scratch_bytes), std::back_inserter(passes));
  graphs_ = compile_graphs(*cudnn_, passes);
  passes_ = std::move(passes);
}

const AttentionPass& FusedAttention::pass_for(const AttentionTensors& tensors) const {
  const AttentionShape& shape = tensors.shape;
  const auto found = std::ranges::find_if(passes_, [&](const AttentionPass& pass) {
    const AttentionProblem& problem = pass.problem;
    return pass.is_backward == static_cast<bool>(tensors.d_qkv) && problem.length == shape.sequence_length &&
           problem.heads == shape.heads && problem.group == shape.group &&
           problem.head_dim == tensors.head_width() && problem.window == shape.window;
  });
  TL_ASSERT(found != passes_.end());
  return *found;
}

void FusedAttention::run(const Queue& queue, const AttentionTensors& tensors) {
  const AttentionPass& pass = pass_for(tensors);
  const auto sizes = pass.call_sizes();
  const int64_t in_call =
      *std::ranges::find_if(sizes, [&](int64_t size) { return size <= tensors.sequences(); });
  for (int64_t done = 0; done < tensors.sequences(); done += in_call) {
    // The last call may repeat some sequences, so that it has the same shape as the others.
    const int64_t first = std::min(done, tensors.sequences() - in_call);
    for (int64_t head = 0; head < tensors.shape.heads; head += pass.tiling.heads)
      HeadGroup(queue, graphs_, pass, tensors, {first, first + in_call}, head).run();
  }
}

}  // namespace tlcoord::cuda
