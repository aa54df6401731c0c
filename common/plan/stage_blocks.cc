#include "common/plan/stage_blocks.h"

#include <algorithm>

#include "common/plan/settings.h"
#include "common/plan/stages.h"
#include "common/plan/zero.h"
#include "proto/model.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

StageBlocks blocks_of(const v1::Plan& plan, const ModelSpec& model, int stage) {
  StageBlocks sum{.stage = stage};
  const int ep = expert_ranks(plan);
  for (const ModelChunk& each : chunks_of(plan, stage)) {
    const Range all = each.blocks(model);
    const Range body = model.blocks_of_layers(each.layers);
    double weights_before = 0;
    for (int64_t block = all.begin; block < all.end; ++block) {
      const BlockCost cost = model.cost_of({block, block + 1}, plan.sequence_length());
      (body.contains(block) ? sum.layers : sum.ends) += cost;
      const double weights = cost.weights - cost.expert_weights + cost.expert_weights / ep;
      sum.weights_of_two_blocks = std::max(sum.weights_of_two_blocks, (weights_before + weights) / plan.tp());
      weights_before = weights;
    }
    sum.layer_count += each.layers.size();
  }
  if (plan.architecture().tied_embeddings())
    sum.tied_weights = model.cost_of(model.layer_around(0), 1).weights / plan.tp();
  const double divided = ep > 1 ? sum.layers.expert_weights : 0;
  const WeightCounts weights{.dense = (sum.layers.weights + sum.ends.weights - divided) / plan.tp() -
                                      (plan.pp() == 1 ? sum.tied_weights : 0),
                             .expert = divided / ep / plan.tp()};
  if (model.has_adapters()) {
    sum.frozen = weights;
    sum.trained.dense = sum.layers.adapter_weights / plan.tp();
  } else {
    sum.trained = weights;
  }
  return sum;
}

}  // namespace

std::vector<StageBlocks> distinct_stages(const v1::Plan& plan, const ModelSpec& model) {
  std::vector<StageBlocks> kinds;
  for (int stage = 0; stage < plan.pp(); ++stage) {
    const StageBlocks blocks = blocks_of(plan, model, stage);
    const auto same = std::ranges::find_if(kinds, [&](const StageBlocks& kind) {
      return kind.stage > 0 && stage < plan.pp() - 1 && kind.layer_count == blocks.layer_count &&
             kind.layers.experts == blocks.layers.experts &&
             kind.layers.windowed.scores == blocks.layers.windowed.scores;
    });
    if (same == kinds.end()) {
      kinds.push_back(blocks);
    } else {
      ++same->alike;
    }
  }
  return kinds;
}

int64_t estimate_state_bytes(const v1::Plan& plan, const StageBlocks& blocks) {
  const double trained = blocks.trained.all();
  const double trained_shard = blocks.trained.in_a_zero_shard(plan);
  const bool is_frozen = blocks.frozen.all() > 0;
  const double trained_size = size_of(stored_dtype(plan));
  const double frozen_size = size_of(frozen_dtype(plan));
  double bytes = shards_weights(plan)
                     ? trained_shard * trained_size +
                           (blocks.frozen.in_a_zero_shard(plan) + blocks.weights_of_two_blocks) * frozen_size
                     : trained * trained_size + blocks.frozen.all() * frozen_size;

  double floats = shards_gradients(plan) ? trained_shard : trained;
  if (shards_gradients(plan) && !is_frozen) floats += blocks.weights_of_two_blocks;
  if (keeps_errors(plan)) floats += trained;
  const int optimizer_roles = stored_dtype(plan) == DType::kFloat32 ? 2 : 3;
  if (plan.offload() == v1::OFFLOAD_NONE) floats += optimizer_roles * trained_shard;
  bytes += floats * kFloatBytes;
  return static_cast<int64_t>(bytes);
}

}  // namespace tlcoord
