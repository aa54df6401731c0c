#pragma once

#include <vector>

#include "common/model/model_spec.h"
#include "common/plan/zero.h"
#include "proto/forward.h"

namespace tlcoord {

// Numbers of weights, by WeightKind.
struct WeightCounts {
  double dense = 0;
  double expert = 0;

  double of(WeightKind kind) const { return kind == WeightKind::kDense ? dense : expert; }
  double all() const { return dense + expert; }
  double in_a_zero_shard(const v1::Plan& plan) const {
    return dense / zero_shards(plan) + expert / zero_shards(plan, WeightKind::kExpert);
  }
};

// What a stage runs, summed up so that the planner can weigh thousands of options quickly.
struct StageBlocks {
  int stage = 0;  // the first that is like this
  int alike = 1;  // how many are
  BlockCost layers;
  BlockCost ends;  // the embedding and the head
  double layer_count = 0;
  // On one rank, before ZeRO divides them.
  WeightCounts trained;
  WeightCounts frozen;
  double tied_weights = 0;           // the model's, whichever stages hold them
  double weights_of_two_blocks = 0;  // the most of any two neighbours
};

// One for each kind of stage that the plan has.
std::vector<StageBlocks> distinct_stages(const v1::Plan& plan, const ModelSpec& model);

// A little less than count_state gives: it leaves out vectors, padding and small buffers.
int64_t estimate_state_bytes(const v1::Plan& plan, const StageBlocks& blocks);

}  // namespace tlcoord
