#include "common/plan/outline.h"

#include <fmt/format.h>
#include <numeric>

#include "common/base/text.h"
#include "common/model/model_config.h"
#include "common/model/model_spec.h"
#include "common/plan/settings.h"
#include "common/plan/stages.h"
#include "common/plan/zero.h"
#include "common/spec/gpu_models.h"
#include "common/spec/job_check.h"
#include "common/spec/job_model.h"
#include "common/spec/trade_offs.h"
#include "proto/job/communication.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

std::vector<int> divisors(int value) {
  std::vector<int> found;
  for (int candidate = 1; candidate <= value; ++candidate) {
    if (value % candidate == 0) found.push_back(candidate);
  }
  return found;
}

}  // namespace

bool has_ranks_to_shard_over(const v1::Job& job, const v1::Plan& plan) {
  const int replicas = job.parallel().zero_group() != 0 ? job.parallel().zero_group() : plan.dp();
  return task_of(job).trains && replicas * context_ranks(plan) > 1;
}

v1::Plan begin_plan(const v1::Job& job, const Mesh& mesh) {
  v1::Plan plan;
  plan.set_task(job.task());
  plan.set_strategy(v1::MEMORY_STRATEGY_BASIC);
  plan.set_dp(mesh.size(Axis::kDp));
  plan.set_tp(mesh.size(Axis::kTp));
  plan.set_pp(mesh.size(Axis::kPp));
  if (mesh.size(Axis::kCp) > 1) plan.set_cp(mesh.size(Axis::kCp));
  if (mesh.ep > 1) plan.set_ep(mesh.ep);
  plan.set_device(device_for(job, false));
  const v1::Precision automatic = is_on_gpus(plan) ? v1::PRECISION_BF16 : v1::PRECISION_FP32;
  plan.set_precision(job.precision() == v1::PRECISION_AUTO ? automatic : job.precision());
  *plan.mutable_order() = job.parallel().order();
  if (task_of(job).runs_user_program) return plan;
  if (is_on_gpus(plan)) {
    plan.set_is_nondeterministic(job.train().is_nondeterministic());
    plan.set_has_even_sequences(!job.data().has_examples() && !job.data().document_mask());
    const v1::Hardware& hardware = job.hardware();
    int capability = hardware.compute_capability();
    // A GPU that is described only by its teraflops keeps 0, and so gets the kernels that every GPU has.
    if (capability == 0 && (!hardware.gpu().empty() || hardware.teraflops() == 0))
      capability = assumed_gpu_model(hardware.gpu()).compute_capability;
    plan.set_compute_capability(capability);
  }
  v1::Communication& communication = *plan.mutable_communication() = job.communication();
  if (!task_of(job).trains || data_ranks(plan) == 1) {
    communication.clear_sync();
    communication.clear_compression();
  }
  if (!has_ranks_to_shard_over(job, plan) && communication.sync() == v1::SYNC_REDUCE_SCATTER)
    communication.clear_sync();
  return plan;
}

Outliner::Outliner(const v1::Job& job) : Outliner(job, model_config_of(job)) {}

Outliner::Outliner(const v1::Job& job, const ModelConfig& config)
    : job_(job),
      architecture_(config.architecture),
      model_(architecture_),
      sequence_length_(job.data().sequence_length()) {
  if (sequence_length_ == 0) sequence_length_ = default_sequence_length(architecture_.max_positions());
  if (sequence_length_ > architecture_.max_positions()) {
    throw JobError(
        "data.sequence_length",
        "data.sequence_length is {}, but the model has only {} positions ({}); lower it{}", sequence_length_,
        architecture_.max_positions(), config.max_positions_key,
        model_.ropes().empty() ? "" : ", or extend the model with RoPE scaling, as docs/models.md shows");
  }
}

int Outliner::chunks_for(const v1::Parallel& layout) const {
  if (!task_of(job_).trains || layout.pp() == 1 || !has_virtual_stages(layout.schedule())) return 1;
  return layout.virtual_stages() != 0 ? layout.virtual_stages() : kDefaultVirtualStages;
}

std::optional<JobError> Outliner::shape_problem(const v1::Parallel& layout) const {
  const Mesh mesh = mesh_of(layout);
  if (const auto problem = model_.tp_problem(mesh.size(Axis::kTp)))
    return JobError("parallel.tp", "{}", *problem);
  if (mesh.size(Axis::kPp) > model_.layers()) {
    return JobError("parallel.pp", "pp {} needs a layer for each stage, but the model has {}",
                    mesh.size(Axis::kPp), count_of(model_.layers(), "layer"));
  }
  if (task_of(job_).trains && mesh.size(Axis::kDp) > job_.train().global_batch_size()) {
    return JobError("parallel.dp",
                    "dp {} needs a sequence for each replica, but train.global_batch_size is {}",
                    mesh.size(Axis::kDp), job_.train().global_batch_size());
  }
  if (task_of(job_).trains && mesh.size(Axis::kDp) % std::max(1, layout.zero_group()) != 0) {
    return JobError("parallel.zero_group",
                    "parallel.zero_group is {}, which does not divide dp {}; it counts the replicas that "
                    "share one copy of the model, so make it one of {}, or remove it",
                    layout.zero_group(), mesh.size(Axis::kDp),
                    fmt::join(divisors(mesh.size(Axis::kDp)), ", "));
  }
  if (const int experts = architecture_.experts().count();
      mesh.ep > 1 && (experts == 0 || experts % mesh.ep != 0)) {
    if (experts == 0)
      return JobError("parallel.ep", "parallel.ep is {}, but the model has no experts; remove it", mesh.ep);
    return JobError("parallel.ep", "ep {} does not divide the model's {}; make it one of {}", mesh.ep,
                    count_of(experts, "expert"), fmt::join(divisors(experts), ", "));
  }
  if (mesh.size(Axis::kDp) % mesh.ep != 0)
    return JobError("parallel.ep", "ep {} does not divide dp {}", mesh.ep, mesh.size(Axis::kDp));
  if (mesh.size(Axis::kCp) > sequence_length_) {
    return JobError("parallel.cp", "cp {} needs a token for each rank, but data.sequence_length is {}",
                    mesh.size(Axis::kCp), sequence_length_);
  }
  if (const int chunks = chunks_for(layout); mesh.size(Axis::kPp) * chunks > model_.layers()) {
    return JobError("parallel.virtual_stages",
                    "pp {} × virtual_stages {} needs {} layers, but the model has {}", mesh.size(Axis::kPp),
                    chunks, mesh.size(Axis::kPp) * chunks, model_.layers());
  }
  return std::nullopt;
}

std::vector<v1::Parallel> Outliner::layouts_of(int ranks) const {
  std::vector<v1::Parallel> layouts;
  v1::Parallel layout = job_.parallel();
  layout.clear_is_auto();
  layout.clear_is_unstated();
  for (const int tp : divisors(ranks)) {
    if (model_.tp_problem(tp)) continue;
    // CP ranks beyond a TP rank's heads would have no attention to compute.
    const int most_cp = task_of(job_).uses_kv_cache ? 1 : architecture_.heads() / tp;
    for (const int cp : divisors(ranks / tp)) {
      if (cp > most_cp) break;
      for (const int pp : divisors(ranks / tp / cp)) {
        layout.set_dp(ranks / tp / cp / pp);
        layout.set_tp(tp);
        layout.set_pp(pp);
        layout.set_cp(cp > 1 ? cp : 0);
        for (const int ep : divisors(std::gcd(layout.dp(), std::max(1, architecture_.experts().count())))) {
          layout.set_ep(ep > 1 ? ep : 0);
          if (!shape_problem(layout)) layouts.push_back(layout);
        }
      }
    }
  }
  return layouts;
}

v1::Plan Outliner::outline(const v1::Parallel& layout) const {
  if (const auto problem = shape_problem(layout)) throw JobError(*problem);
  v1::Plan plan = begin_plan(job_, mesh_of(layout));
  *plan.mutable_architecture() = architecture_;
  plan.set_sequence_length(sequence_length_);
  split_layers(plan, model_, chunks_for(layout));
  if (!task_of(job_).trains) return plan;
  if (layout.pp() > 1 || layout.schedule() == v1::SCHEDULE_GPIPE) plan.set_schedule(layout.schedule());

  return plan;
}

}  // namespace tlcoord
