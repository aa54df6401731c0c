#pragma once

#include <algorithm>

#include "common/base/dtype.h"
#include "proto/plan.pb.h"

// What a plan's settings mean, also where an earlier release left them unset.
namespace tlcoord {

inline bool is_on_gpus(const v1::Plan& plan) { return plan.device() == v1::DEVICE_CUDA; }

// Of activations, and of the weights as products read them. All that is summed over a step stays fp32.
inline DType working_dtype(const v1::Plan& plan) {
  return plan.precision() == v1::PRECISION_BF16 ? DType::kBFloat16 : DType::kFloat32;
}

inline const char* precision_name(const v1::Plan& plan) {
  return plan.precision() == v1::PRECISION_BF16 ? "bf16" : "fp32";
}

// Whether the first and the last stage both hold the embedding, and so sum its gradient.
inline bool has_tied_group(const v1::Plan& plan) {
  return plan.pp() > 1 && plan.architecture().tied_embeddings();
}

inline int largest_micro_batch(const v1::Plan& plan) {
  return std::max(plan.micro_batch_size(), plan.largest_micro_batch());
}
inline int most_micro_batches(const v1::Plan& plan) {
  return std::max(plan.micro_batches(), plan.most_micro_batches());
}

// Under dynamic batching, a replica gets up to twice its even share, and every other one a sample at least.
inline int largest_share(int global_batch_size, int dp) {
  return std::min(global_batch_size - dp + 1, 2 * ((global_batch_size + dp - 1) / dp));
}

inline v1::MemoryStrategy strategy_of(const v1::Plan& plan) {
  return std::max(plan.strategy(), v1::MEMORY_STRATEGY_BASIC);
}

inline v1::Codec codec_of(const v1::Plan& plan) { return plan.communication().compression().type(); }
inline bool shards_optimizer(const v1::Plan& plan) {
  return plan.communication().sync() == v1::SYNC_REDUCE_SCATTER;
}
inline bool keeps_errors(const v1::Plan& plan) {
  return codec_of(plan) != v1::CODEC_NONE && !plan.communication().compression().drops_errors();
}
// Whether a codec carries something of its own from step to step.
inline bool has_residuals(const v1::Plan& plan) {
  return keeps_errors(plan) || codec_of(plan) == v1::CODEC_POWER_SGD;
}
// Whether each replica has state that no other has.
inline bool replicas_differ(const v1::Plan& plan) { return shards_optimizer(plan) || has_residuals(plan); }

}  // namespace tlcoord
