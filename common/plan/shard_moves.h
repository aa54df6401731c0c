#pragma once

#include <map>

#include "common/model/model_spec.h"
#include "common/plan/parameter_layout.h"
#include "common/plan/program.h"

// The instructions and the buffers with which ZeRO-2 and ZeRO-3 run a stage's program.
//
// There is one buffer for gathered weights and one for gradients, and blocks take turns at the two ends of
// each. While a block runs, the next block's weights are gathered at the other end of the first buffer, and
// the last block's gradients are reduced at the other end of the second.
namespace tlcoord {

// What a block takes of each buffer, or the buffers' sizes.
struct Footprint {
  int64_t weight_bytes = 0;
  int64_t gradient_elements = 0;

  int64_t gradient_bytes() const { return gradient_elements * kFloatBytes; }
};

struct ShardBuffers {
  std::map<int64_t, Footprint> by_block;
  Footprint size;  // enough for any two neighbouring blocks
};

// Empty below ZeRO-2.
ShardBuffers lay_out_shard_buffers(const v1::Plan& plan, const ParameterLayout& layout);

// Cuts every pass into its blocks, and puts the moves between them. `mode` is training or scoring.
Program with_shard_moves(const Program& program, const v1::Plan& plan, const ModelSpec& model, int stage,
                         const ShardBuffers& buffers, Mode mode);

// Throws unless every block finds its weights gathered and its gradients zeroed, nothing is overwritten while
// it is in use or in flight, and every gradient ends up in its shard.
void verify_shard_moves(const Program& program, const ShardBuffers& buffers);

// Proves both that and freedom from deadlock for the plan's training step, beside a replica that has one
// micro-batch fewer.
void verify_sharded_step(const v1::Plan& plan);

}  // namespace tlcoord
