#include "common/plan/settings.h"

#include <algorithm>

#include "common/spec/task.h"
#include "proto/job/communication.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {

bool is_on_gpus(const v1::Plan& plan) { return plan.device() == v1::DEVICE_CUDA; }

DType working_dtype(const v1::Plan& plan) {
  return plan.precision() == v1::PRECISION_BF16 ? DType::kBFloat16 : DType::kFloat32;
}

bool has_frozen_weights(const v1::Plan& plan) { return plan.architecture().has_adapters(); }

DType frozen_dtype(const v1::Plan& plan) {
  const v1::Adapters::Dtype stored = plan.architecture().adapters().base_dtype();
  if (working_dtype(plan) == DType::kBFloat16 || stored == v1::Adapters::BF16) return DType::kBFloat16;
  return stored == v1::Adapters::FP16 ? DType::kFloat16 : DType::kFloat32;
}

const char* precision_name(const v1::Plan& plan) {
  return plan.precision() == v1::PRECISION_BF16 ? "bf16" : "fp32";
}

bool has_tied_group(const v1::Plan& plan) {
  return plan.pp() > 1 && plan.architecture().tied_embeddings() && !has_frozen_weights(plan);
}

int kv_head_copies(const v1::Plan& plan) {
  return plan.has_architecture() ? std::max(1, plan.tp() / plan.architecture().kv_heads()) : 1;
}

HeadCounts heads_on_tp_rank(const v1::Plan& plan) {
  return HeadCounts{plan.architecture().heads(), plan.architecture().kv_heads()}.on_tp_rank(plan.tp());
}

int token_granule(const v1::Plan& plan) {
  return context_ranks(plan) * (plan.sequence_parallel() ? plan.tp() : 1);
}

int largest_micro_batch(const v1::Plan& plan) {
  return std::max(plan.micro_batch_size(), plan.largest_micro_batch());
}

int most_micro_batches(const v1::Plan& plan) {
  return std::max(plan.micro_batches(), plan.most_micro_batches());
}

int largest_share(int global_batch_size, int dp) {
  return std::min(global_batch_size - dp + 1, 2 * ((global_batch_size + dp - 1) / dp));
}

Mode mode_of(const v1::Plan& plan) {
  const Task& task = task_of(plan.task());
  if (task.trains) return Mode::kTraining;
  return task.uses_kv_cache ? Mode::kDecoding : Mode::kScoring;
}

Checkpointing checkpointing_of(const v1::Plan& plan) {
  switch (plan.strategy()) {
    case v1::MEMORY_STRATEGY_STANDARD: return Checkpointing::kSelective;
    case v1::MEMORY_STRATEGY_AGGRESSIVE: return Checkpointing::kFull;
    case v1::MEMORY_STRATEGY_EXTREME: return Checkpointing::kOffload;
    default: return Checkpointing::kNone;
  }
}

bool compresses_gradients(const v1::Plan& plan) {
  return plan.communication().compression().type() != v1::CODEC_NONE;
}

bool keeps_errors(const v1::Plan& plan) {
  return compresses_gradients(plan) && !plan.communication().compression().drops_errors();
}

bool has_residuals(const v1::Plan& plan) {
  return keeps_errors(plan) || plan.communication().compression().type() == v1::CODEC_POWER_SGD;
}

bool replicas_differ(const v1::Plan& plan) {
  return shards_optimizer(plan) || has_residuals(plan) || expert_ranks(plan) > 1;
}

}  // namespace tlcoord
