#include "worker/engine/optim/shard_mover.h"

namespace tlcoord {

void ShardMover::run(const ShardMove& move) {
  switch (move.kind) {
    case ShardMove::kGather: return gather(move);
    case ShardMove::kReduceScatter: return reduce_scatter(move);
    case ShardMove::kAwait: return run_after(stream_, device_.compute_stream());
    case ShardMove::kAccumulate: return accumulate(move);
  }
}

void ShardMover::gather(const ShardMove& move) {
  const BlockRuns& runs = parameters_.layout().by_block.at(move.block);
  for (const Segment& run : runs.frozen)
    gather_run(run, parameters_.frozen_bytes(own_part(run)),
               parameters_.gathered_frozen_bytes(move.block, move.at, run.span));
  for (const Segment& run : runs.trained)
    gather_run(run, parameters_.weights(own_part(run)),
               parameters_.gathered_weights(move.block, move.at, run.span));
}

// The copy rounds fp32 weights to the working precision.
void ShardMover::gather_run(const Segment& run, Tensor own, Tensor whole) {
  device_.copy(own, group_of(run).shard(whole, group_of(run).rank()));
  run_after(device_.compute_stream(), stream_);
  group_of(run).all_gather(whole, stream_);
}

void ShardMover::reduce_scatter(const ShardMove& move) {
  run_after(device_.compute_stream(), stream_);
  for (const Segment& run : parameters_.layout().by_block.at(move.block).trained)
    group_of(run).reduce_scatter(parameters_.whole_gradients(move.block, move.at, run.span), Reduction::kSum,
                                 stream_);
}

void ShardMover::accumulate(const ShardMove& move) {
  for (const Segment& run : parameters_.layout().by_block.at(move.block).trained) {
    const Tensor whole = parameters_.whole_gradients(move.block, move.at, run.span);
    device_.model_kernels().add(group_of(run).shard(whole, group_of(run).rank()), 1,
                                parameters_.gradients(own_part(run)));
    device_.clear(whole);
  }
}

}  // namespace tlcoord
