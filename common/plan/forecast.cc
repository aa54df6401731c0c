#include "common/plan/forecast.h"

#include "common/model/model_spec.h"
#include "common/plan/ownership.h"
#include "common/plan/rates.h"
#include "common/plan/settings.h"
#include "common/plan/snapshots.h"
#include "common/spec/job_check.h"
#include "common/spec/job_sizes.h"
#include "proto/job/hardware.proto.h"

namespace tlcoord {
namespace {

void add_host_memory(const v1::Job& job, const v1::Plan& plan, v1::Forecast& forecast) {
  const Mesh mesh = Mesh::of(plan);
  const int nodes = static_cast<int>(ceil_div(mesh.size(), forecast.ranks_per_node()));
  for (int node = 0; node < nodes; ++node) {
    const Range ranks = chunk(mesh.size(), forecast.ranks_per_node(), node);
    int64_t required = 0;
    for (auto rank = static_cast<int>(ranks.begin); rank < ranks.end; ++rank) {
      const v1::Memory& memory = plan.stages(mesh.coordinate_of(rank)[Axis::kPp]).memory();
      required += is_on_gpus(plan) ? memory.offloaded() : memory.total();
    }
    // A node holds its neighbour's snapshot copies, which are taken to be as large as its own.
    const StateCopies copies = state_copies_on(plan, ranks);
    const int64_t snapshots =
        wants_snapshots(job) ? copies.snapshots + (nodes > 1 ? copies.on_another_node : 0) : 0;
    forecast.set_required_host_bytes(std::max(forecast.required_host_bytes(), required));
    forecast.set_optional_host_bytes(std::max(forecast.optional_host_bytes(), copies.staging + snapshots));
  }
}

}  // namespace

double flops_per_token(const v1::Plan& plan) {
  const ModelSpec model(plan.architecture());
  const BlockCost cost = model.cost_of(model.all_blocks(), plan.sequence_length());
  // MFU's usual definition counts attention's masked half too.
  const double attention = 4 * cost.causal.multiply_adds;
  // A frozen weight takes two matmuls, and a trained one three.
  if (model.has_adapters()) return 4 * cost.matmul_work + 6 * (cost.adapter_weights + attention);
  return 6 * (cost.matmul_work + attention);
}

v1::Forecast forecast_run(const v1::Job& job, const v1::Plan& plan) {
  const Rates rates = rates_for(job, plan);
  const int ranks = Mesh::of(plan).size();
  v1::Forecast forecast;
  forecast.set_tokens_per_second(1.0 * global_batch_size(job) * plan.sequence_length() / plan.step_seconds());
  if (is_on_gpus(plan) || job.hardware().teraflops() > 0)
    forecast.set_flops_utilisation(forecast.tokens_per_second() * flops_per_token(plan) /
                                   (ranks * rates.flops / kShareOfPeak));
  forecast.set_checkpoint_bytes(std::ssize(kRoles) * kFloatBytes *
                                ModelSpec(plan.architecture()).trained_parameter_count());
  forecast.set_ranks_per_node(std::min(ranks, rates.ranks_per_node));
  add_host_memory(job, plan, forecast);
  return forecast;
}

}  // namespace tlcoord
