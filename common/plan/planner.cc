#include "common/plan/planner.h"

#include "common/base/text.h"
#include "common/plan/advice.h"
#include "common/plan/forecast.h"
#include "common/plan/layout_search.h"
#include "common/plan/outline.h"
#include "common/plan/settings.h"
#include "common/plan/shard_moves.h"
#include "common/plan/sizing.h"
#include "common/plan/zero.h"
#include "common/spec/job_check.h"
#include "common/spec/trade_offs.h"
#include "proto/job/collectives.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/job/train.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

v1::Parallel requested_layout(const v1::Job& job) {
  v1::Parallel layout = job.parallel();
  layout.set_dp(data_parallel_size(job));
  if (expert_parallel_size(job) == 1) layout.clear_ep();
  return layout;
}

Mesh requested_mesh(const v1::Job& job) { return mesh_of(requested_layout(job)); }

void check_world_size(const v1::Job& job) {
  const Mesh mesh = requested_mesh(job);
  const int world = world_size(job);
  if (mesh.size() != world && job.parallel().dp() == 0) {
    const std::string cp = mesh.size(Axis::kCp) > 1 ? fmt::format(" × cp {}", mesh.size(Axis::kCp)) : "";
    throw JobError("parallel", "tp {} × pp {}{} is {}, which does not divide resources.world_size, {}",
                   mesh.size(Axis::kTp), mesh.size(Axis::kPp), cp, replica_size(job.parallel()), world);
  }
  if (mesh.size() != world) {
    throw JobError("parallel", "{} is {}, but resources.world_size is {}", mesh.to_string(),
                   count_of(mesh.size(), "rank"), world);
  }
  if (mesh.size(Axis::kDp) % mesh.ep == 0) return;
  if (job.parallel().dp() != 0) {
    throw JobError(
        "parallel.ep",
        "ep {} does not divide dp {}; an ep group is made of replicas, so make dp a multiple of ep", mesh.ep,
        mesh.size(Axis::kDp));
  }
  throw JobError("parallel.ep",
                 "an ep group of {} takes {}, which does not divide resources.world_size{}, {}; make that a "
                 "multiple, or lower parallel.ep",
                 count_of(mesh.ep, "replica"), count_of(mesh.ep * replica_size(job.parallel()), "rank"),
                 job.resources().min_world_size() > 0 ? ".max" : "", world);
}

v1::Plan plan_without_model(const v1::Job& job) {
  check_world_size(job);

  v1::Plan plan = begin_plan(job, requested_mesh(job));
  for (int stage = 0; stage < plan.pp(); ++stage) plan.add_stages();
  return plan;
}

v1::Plan plan_collectives(const v1::Job& job, const MemoryCheck& check_memory) {
  v1::Plan plan = plan_without_model(job);
  // A buffer to send from and one to receive in, each with at least an element for every rank.
  const int64_t bytes = 2 * std::max(job.collectives().max_bytes(), int64_t{4} * world_size(job));
  for (v1::Stage& stage : *plan.mutable_stages()) {
    v1::Memory& memory = *stage.mutable_memory();
    memory.set_activations(bytes);
    memory.set_total(bytes);
  }
  if (const std::string problem = memory_problem(job, plan, check_memory); !problem.empty())
    throw JobError("collectives.max_size", "{}; lower collectives.max_size", problem);
  return plan;
}

v1::Job fixed_at(v1::Job job, int world_size) {
  job.mutable_resources()->set_world_size(world_size);
  job.mutable_resources()->clear_min_world_size();
  return job;
}

v1::Plan plan_with_model(const v1::Job& job, const MemoryCheck& check_memory) {
  check_world_size(job);
  return size_plan(job, Outliner(job).outline(requested_layout(job)), check_memory);
}

// An elastic job reserves one amount of memory for all of its sizes. The smallest size usually needs most.
// But compression buffers exist only from two replicas on, and all-gather buffers grow with the replicas, so
// this also tries the second smallest size and the largest.
v1::Plan plan_elastic(const v1::Job& job, const MemoryCheck& check_memory) {
  check_world_size(job);
  if (const auto problem = Outliner(job).shape_problem(requested_layout(job))) throw JobError(*problem);
  const std::vector<int> sizes = possible_sizes(job);
  const MemoryCheck as_elastic = [&](v1::Plan plan) {
    plan.set_elastic_bytes(peak_memory(plan));
    return memory_problem(job, plan, check_memory);
  };
  v1::Plan smallest = plan_with_model(fixed_at(job, sizes.back()), as_elastic);
  int64_t most = peak_memory(smallest);
  const MemoryCheck as_smallest_does = [&](const v1::Plan& plan) {
    v1::Plan sketch = begin_plan(job, Mesh::of(smallest));
    *sketch.mutable_architecture() = plan.architecture();
    sketch.set_elastic_bytes(peak_memory(plan));
    return memory_problem(job, sketch, check_memory);
  };
  for (const int size : {sizes[sizes.size() - std::min<size_t>(2, sizes.size())], sizes.front()}) {
    const v1::Plan larger = plan_with_model(fixed_at(job, size), as_smallest_does);
    most = std::max(most, peak_memory(larger));
    reserve_offloaded_bytes(smallest, offloaded_bytes(larger));
  }
  reserve_offloaded_bytes(smallest, offloaded_bytes(smallest));
  smallest.set_elastic_bytes(most);
  return resize(job, smallest, world_size(job));
}

v1::Plan plan_as_stated(const v1::Job& job, const MemoryCheck& check_memory) {
  return job.resources().min_world_size() == 0 ? plan_with_model(job, check_memory)
                                               : plan_elastic(job, check_memory);
}

v1::Plan plan_by_search(const v1::Job& job, const MemoryCheck& check_memory) {
  const int least = job.resources().min_world_size();
  if (least == 0) return search_layouts(job, world_size(job), check_memory);
  v1::Job settled = job;
  const v1::Plan found = search_layouts(fixed_at(job, least), world_size(job), check_memory);
  keep_layout(found, settled);
  v1::Plan plan = plan_elastic(settled, check_memory);
  *plan.mutable_candidates() = found.candidates();
  return plan;
}

// Whether the plan fits only by means that expert parallelism would spare it. From ZeRO-2 on, every
// micro-batch moves all experts, although a token uses only a few.
bool is_crowded_by_experts(const v1::Job& job, const v1::Plan& plan) {
  const bool chose_to_recompute = job.memory().strategy() == v1::MEMORY_STRATEGY_AUTO &&
                                  !job.memory().gradient_checkpointing() &&
                                  checkpointing_of(plan) >= Checkpointing::kFull;
  return plan.architecture().has_experts() && (shards_gradients(plan) || chose_to_recompute);
}

// Its refusals carry no advice.
v1::Plan find_plan(const v1::Job& job, const MemoryCheck& check_memory) {
  if (job.parallel().is_auto()) return plan_by_search(job, check_memory);
  try {
    v1::Plan plan = plan_as_stated(job, check_memory);
    if (!job.parallel().is_unstated() || !is_crowded_by_experts(job, plan)) return plan;
  } catch (const JobError&) {
    if (!job.parallel().is_unstated()) throw;
  }
  return plan_by_search(job, check_memory);
}

std::string advice_for(const v1::Job& job, const JobError& refusal, const MemoryCheck& check_memory) {
  if (refusal.key() == "parallel.zero_group" || refusal.key() == "parallel.ep")
    return "";  // they have their own cures
  const bool has_own_layout = !leaves_layout_open(job.parallel());
  const int world = possible_sizes(job).back();
  const v1::Job fixed = fixed_at(job, world);
  const bool is_for_size =
      refusal.key() == "resources.max_memory_per_device" || refusal.key() == "train.micro_batch_size";
  std::string advice;
  if (has_own_layout && !is_for_size) {
    advice = suggest_layouts(job, sizes_down_from(world_size(job)), check_memory);
    return advice.empty() ? "; no nearby layout works" : advice;
  }
  advice = suggest_settings(job, [&](const v1::Job& changed) {
    try {
      find_plan(changed, check_memory);
      return true;
    } catch (const JobError&) {
      return false;
    }
  });
  if (has_own_layout) {
    // More ranks need less memory each.
    std::vector<int> sizes = {world, 2 * world, 4 * world, 8 * world};
    std::erase_if(sizes, [](int size) { return size > kMaxWorldSize; });
    advice += suggest_layouts(fixed, sizes, check_memory);
  }
  return advice.empty() ? "; the job needs more or larger devices, or a smaller model" : advice;
}

void keep_sharding(const v1::Plan& plan, v1::Job& job) {
  v1::Parallel& parallel = *job.mutable_parallel();
  if (has_ranks_to_shard_over(job, plan)) parallel.set_zero(zero_stage(plan));
  if (plan.tp() > 1 && plan.has_architecture() && !task_of(job).uses_kv_cache)
    parallel.set_sequence_parallel(plan.sequence_parallel());
  if (parallel.has_zero()) parallel.clear_is_unstated();
}

v1::Plan finished(const v1::Job& job, v1::Plan plan) {
  if (!task_of(job).trains) return plan;
  verify_sharded_step(plan);
  *plan.mutable_forecast() = forecast_run(job, plan);
  return plan;
}

}  // namespace

v1::Plan plan_job(const v1::Job& job, const MemoryCheck& check_memory) {
  if (task_of(job).runs_user_program) return plan_without_model(job);
  if (!task_of(job).has_model) return plan_collectives(job, check_memory);
  const Outliner checked(job);  // no layout cures an error in the model or the sequence length
  try {
    return finished(job, find_plan(job, check_memory));
  } catch (const JobError& error) {
    throw JobError(error.key(), "{}{}", error.what(), advice_for(job, error, check_memory));
  }
}

v1::Plan resize(const v1::Job& job, v1::Plan plan, int world_size) {
  if (world_size == Mesh::of(plan).size()) return plan;
  const int64_t limit = plan.elastic_bytes();
  const int64_t host_limit = offloaded_bytes(plan);
  plan.set_dp(world_size / (Mesh::of(plan).size() / plan.dp()));
  if (!task_of(job).has_model) return plan;
  const v1::Job fixed = fixed_at(job, world_size);
  const v1::Plan outline = Outliner(fixed).outline(requested_layout(fixed));
  try {
    plan = size_plan(fixed, outline, [&](const v1::Plan& each) {
      return peak_memory(each) <= limit && offloaded_bytes(each) <= host_limit ? "" : "over";
    });
  } catch (const JobError&) {
    // Alignment can make this size need slightly more than the sizes that were tried. The ranks still enforce
    // the job's own limit.
    v1::Job unbound = fixed;
    unbound.mutable_resources()->clear_max_memory_per_device_bytes();
    unbound.mutable_hardware()->clear_gpu();
    plan = size_plan(unbound, outline, {});
  }
  plan.set_elastic_bytes(limit);
  reserve_offloaded_bytes(plan, host_limit);
  return finished(job, std::move(plan));
}

bool leaves_layout_open(const v1::Parallel& parallel) { return parallel.is_auto() || parallel.is_unstated(); }

bool has_chosen_layout(const v1::Job& job, const v1::Plan& plan) {
  const bool is_data_parallel = plan.dp() == Mesh::of(plan).size() && plan.candidates().empty();
  return job.parallel().is_auto() || (job.parallel().is_unstated() && !is_data_parallel);
}

void keep_layout(const v1::Plan& plan, v1::Job& job) {
  if (!has_chosen_layout(job, plan)) return;
  v1::Parallel& parallel = *job.mutable_parallel();
  parallel.clear_is_auto();
  parallel.clear_is_unstated();
  parallel.set_tp(plan.tp());
  parallel.set_pp(plan.pp());
  parallel.set_cp(plan.cp());
  parallel.set_ep(plan.ep());
  parallel.set_zero_group(plan.zero_group());
  keep_sharding(plan, job);
  parallel.set_schedule(plan.schedule());
  if (has_virtual_stages(plan.schedule())) parallel.set_virtual_stages(virtual_stages(plan));
  if (plan.offload() != v1::OFFLOAD_NONE) job.mutable_memory()->set_offload(plan.offload());
}

void keep_sizes(const v1::Plan& plan, v1::Job& job) {
  keep_sharding(plan, job);
  if (mode_of(plan) == Mode::kDecoding)
    return job.mutable_generate()->set_max_batch_size(plan.micro_batch_size() * plan.micro_batches());
  v1::DynamicBatching& batching = *job.mutable_train()->mutable_dynamic_batching();
  const int least = batching.enabled() ? batching.min_micro_batch_size() : 1;
  if (job.train().micro_batch_size() == 0)
    job.mutable_train()->set_micro_batch_size(std::max(least, plan.micro_batch_size()));
  if (batching.enabled())
    batching.set_max_micro_batch_size(std::max(job.train().micro_batch_size(), largest_micro_batch(plan)));
  if (job.memory().strategy() == v1::MEMORY_STRATEGY_AUTO)
    job.mutable_memory()->set_strategy(plan.strategy());
}

}  // namespace tlcoord
