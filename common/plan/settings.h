#pragma once

#include "common/base/dtype.h"
#include "common/model/head_partition.h"
#include "common/model/mode.h"
#include "common/plan/zero.h"
#include "proto/job/choices.proto.h"
#include "proto/plan.proto.h"

// What a plan's settings mean.
namespace tlcoord {

bool is_on_gpus(const v1::Plan& plan);

// Of a plan that has a model.
Mode mode_of(const v1::Plan& plan);
Checkpointing checkpointing_of(const v1::Plan& plan);

// Of activations, and of the weights as matmuls read them. Everything that is summed over a step stays fp32.
DType working_dtype(const v1::Plan& plan);

// LoRA: only the adapters are trained.
bool has_frozen_weights(const v1::Plan& plan);
// Of frozen matrices: 16 bits if the working precision or the model's files have that. Kernels widen them as
// they read them. For a plan without any, it is the working precision.
DType frozen_dtype(const v1::Plan& plan);

const char* precision_name(const v1::Plan& plan);

// Whether the first and the last stage both hold the embedding, and so sum its gradient.
bool has_tied_group(const v1::Plan& plan);

// How many TP ranks hold a copy of each KV head.
int kv_head_copies(const v1::Plan& plan);
// The attention heads of one rank, before context parallelism deals them out.
HeadCounts heads_on_tp_rank(const v1::Plan& plan);

// A micro-batch is padded to a multiple of this many tokens, so that the ranks that divide it get equal
// parts.
int token_granule(const v1::Plan& plan);

int largest_micro_batch(const v1::Plan& plan);
int most_micro_batches(const v1::Plan& plan);

// Under dynamic batching, a replica gets up to twice its even share, but leaves every other replica at least
// one sample.
int largest_share(int global_batch_size, int dp);

bool compresses_gradients(const v1::Plan& plan);

// Error feedback: what compression loses of a gradient is added to the next one.
bool keeps_errors(const v1::Plan& plan);
// Whether compression has state that lasts from step to step: error feedback, or PowerSGD's factors.
bool has_residuals(const v1::Plan& plan);
// Whether replicas hold different state: ZeRO's shards, residuals or experts.
bool replicas_differ(const v1::Plan& plan);

}  // namespace tlcoord
