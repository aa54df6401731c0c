#pragma once

// Which attention kernel a plan runs, and on which shapes.

#include <string>

#include "common/base/attention_tiling.h"
#include "proto/plan.proto.h"

namespace tlcoord {

// Why the plan's attention is chunked: made of matmuls, with the scores in memory. Empty if it is fused.
std::string why_chunked(const v1::Plan& plan);

// The CPU's attention and generation's are fused too, but by our own kernels.
bool uses_cudnn(const v1::Plan& plan);

// One for each sliding window among the layers, and if sequences are packed for each padded length, longest
// first.
std::vector<AttentionProblem> attention_problems(const v1::Plan& plan);

// The memory in which a GPU regroups packed sequences. 0 if the plan has none.
int64_t regrouping_bytes(const v1::Plan& plan);

// The scratch memory of the plan's attention on a GPU.
int64_t attention_scratch_bytes(const v1::Plan& plan);

}  // namespace tlcoord
