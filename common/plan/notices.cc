#include <fmt/core.h>

#include "common/base/text.h"
#include "common/model/model_spec.h"
#include "common/plan/attention.h"
#include "common/plan/planner.h"
#include "common/plan/schedule.h"
#include "common/plan/settings.h"
#include "common/plan/zero.h"
#include "common/spec/job_check.h"
#include "common/spec/names.h"
#include "common/spec/trade_offs.h"
#include "proto/job/communication.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/job/train.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

using Notices = std::vector<std::string>;

void note_schedule(const v1::Parallel& parallel, const v1::Plan& plan, Notices& notices) {
  const std::string name = name_of(parallel.schedule());
  if (leaves_layout_open(parallel)) return;
  if (parallel.schedule() != plan.schedule() && plan.pp() == 1) {
    notices.push_back(
        fmt::format("parallel.schedule {} does not apply to one stage; raise parallel.pp", name));
  } else if (parallel.schedule() != plan.schedule()) {
    notices.push_back(
        fmt::format("parallel.schedule {} needs activations that memory.strategy {} does not keep, so the "
                    "schedule is 1f1b",
                    name, name_of(plan.strategy())));
  }
  if (splits_backward(plan.schedule()) && has_frozen_weights(plan)) {
    notices.push_back(fmt::format(
        "parallel.schedule {} defers the weight gradients, which LoRA does not compute; 1f1b is as quick",
        name));
  }
  if (splits_backward(plan.schedule()) && plan.architecture().has_experts())
    notices.push_back(
        fmt::format("parallel.schedule {} does not defer the experts' weight gradients, so it removes only a "
                    "part of the pipeline bubble",
                    name));
  if (parallel.virtual_stages() != 0 && !has_virtual_stages(parallel.schedule()))
    notices.emplace_back("parallel.virtual_stages applies only to the schedules interleaved and round_robin");
}

void note_gradient_reduction(const v1::Job& job, const v1::Plan& plan, Notices& notices) {
  const v1::Communication& communication = job.communication();
  const v1::Compression& compression = communication.compression();
  const char* advice = job.parallel().is_auto() ? ", which 'parallel: auto' chose" : "; raise parallel.dp";
  if (communication.sync() != plan.communication().sync())
    notices.push_back(fmt::format("communication.sync does not apply to one replica{}", advice));
  if (compression.type() != plan.communication().compression().type())
    notices.push_back(fmt::format("communication.compression does not apply to one replica{}", advice));
  const bool is_encoded = plan.communication().compression().type() == v1::CODEC_QUANTIZE ||
                          plan.communication().compression().type() == v1::CODEC_TOP_K;
  if (communication.algorithm() != v1::ALGORITHM_ADAPTIVE &&
      (is_encoded || plan.communication().sync() != v1::SYNC_ALL_REDUCE ||
       (shards_optimizer(plan) && zero_copies(plan) == 1)))
    notices.emplace_back(
        "communication.algorithm applies only to all-reduces, so not to gradients under this sync, ZeRO "
        "stage and compression");
  const auto note = [&](const char* key, double value, v1::Codec codec) {
    if (value != 0 && compression.type() != codec)
      notices.push_back(
          fmt::format("communication.compression.{} applies only to the type {}", key, name_of(codec)));
  };
  note("bits", compression.bits(), v1::CODEC_QUANTIZE);
  note("ratio", compression.ratio(), v1::CODEC_TOP_K);
  note("rank", compression.rank(), v1::CODEC_POWER_SGD);
  if (compression.drops_errors() && compression.type() == v1::CODEC_NONE)
    notices.emplace_back("communication.compression.error_feedback does not apply without a type");
}

void note_sharding(const v1::Job& job, const v1::Plan& plan, Notices& notices) {
  const v1::Parallel& parallel = job.parallel();
  if (parallel.zero() > zero_stage(plan)) {
    notices.push_back(fmt::format("parallel.zero {} has only one rank to shard over; raise {}",
                                  parallel.zero(),
                                  plan.dp() > 1 ? "parallel.zero_group" : "parallel.dp or parallel.cp"));
  } else if (parallel.zero_group() != 0 && !shards_optimizer(plan)) {
    notices.emplace_back(
        "parallel.zero_group does not apply, since nothing is sharded; set parallel.zero to 1, 2 or 3");
  }
  if (shards_gradients(plan) && job.communication().bucket_bytes() != kDefaultBucketBytes)
    notices.emplace_back(
        "communication.bucket_size does not apply from ZeRO-2 on, where each block is one bucket");
  if (parallel.has_zero() && parallel.zero() < zero_stage(plan))
    notices.emplace_back("communication.sync reduce_scatter is ZeRO-1, so parallel.zero is 1 and not 0");
}

void note_long_rope(const v1::Plan& plan, Notices& notices) {
  const ModelSpec model(plan.architecture());
  for (const RopeSpec& rope : model.ropes()) {
    if (!rope.uses_long_frequencies(plan.sequence_length())) continue;
    notices.push_back(
        fmt::format("data.sequence_length is above the model's original {} positions, so all sequences, "
                    "short ones too, use LongRoPE's long factors",
                    rope.original_positions));
  }
}

}  // namespace

std::string notice_of_chosen_layout(const v1::Job& job, const v1::Plan& plan) {
  if (!job.parallel().is_unstated() || !has_chosen_layout(job, plan)) return "";
  const int ranks = Mesh::of(plan).size();
  const bool lacks_samples = task_of(job).trains && ranks > job.train().global_batch_size();
  if (!lacks_samples && plan.architecture().has_experts())
    return "with dp alone the experts would leave too little memory, so the planner chose " +
           Mesh::of(plan).to_string();
  return fmt::format("dp {} would {}, so the planner chose {}", ranks,
                     lacks_samples ? "need a larger train.global_batch_size" : "not fit in memory",
                     Mesh::of(plan).to_string());
}

std::vector<std::string> plan_notices(const v1::Job& job, const v1::Plan& plan) {
  Notices notices;
  if (job.parallel().is_auto() && !task_of(job).has_model) {
    notices.emplace_back("'parallel: auto' has no model to go by, so every rank is a replica");
  } else if (job.parallel().is_auto() && job.resources().world_size() == 0) {
    notices.emplace_back("'parallel: auto' has one rank to plan for; set resources.world_size");
  }
  const v1::Communication& communication = plan.communication();
  if (Mesh::of(plan).size() == 1 &&
      (communication.algorithm() != v1::ALGORITHM_ADAPTIVE || communication.max_chunk_bytes() != 0))
    notices.emplace_back("communication.algorithm and max_chunk_size do not apply to one rank");
  if (plan.has_architecture()) note_long_rope(plan, notices);
  if (std::string notice = notice_of_chosen_layout(job, plan); !notice.empty())
    notices.push_back(std::move(notice));
  if (job.parallel().sequence_parallel() && plan.has_architecture() && plan.tp() == 1 &&
      !task_of(job).uses_kv_cache)
    notices.emplace_back("parallel.sequence_parallel does not apply to one TP rank; raise parallel.tp");
  if (plan.has_architecture() && context_ranks(plan) > heads_on_tp_rank(plan).heads) {
    notices.push_back(fmt::format(
        "cp {} is more than a TP rank's {}, so some ranks idle during attention; a smaller cp is quicker",
        plan.cp(), count_of(heads_on_tp_rank(plan).heads, "attention head")));
  }
  if (!task_of(job).trains) return notices;

  note_schedule(job.parallel(), plan, notices);
  note_gradient_reduction(job, plan, notices);
  note_sharding(job, plan, notices);
  if (job.train().is_nondeterministic() && !uses_cudnn(plan))
    notices.emplace_back(
        "train.deterministic: false does not apply, since only cuDNN's attention on GPUs has a faster form");
  if (job.memory().offload() == v1::OFFLOAD_CPU && plan.offload() == v1::OFFLOAD_NONE)
    notices.emplace_back("memory.offload cpu does not apply on a CPU, whose memory is the host's; try disk");
  if (const v1::DynamicBatching& batching = job.train().dynamic_batching();
      !batching.enabled() && (batching.min_micro_batch_size() > 1 || batching.max_micro_batch_size() != 0 ||
                              (batching.every() != 0 && batching.every() != kDefaultTuningSteps)))
    notices.emplace_back("train.dynamic_batching's settings do not apply until it is enabled");
  return notices;
}

}  // namespace tlcoord
