#include "coordinator/core/host_memory.h"

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/plan/snapshots.h"
#include "common/spec/job_check.h"
#include "coordinator/core/survivors.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/memory.proto.h"

namespace tlcoord {
namespace {

using CapacityByNode = std::map<std::string, Capacity>;

StateCopies needs_of(const v1::Plan& plan, const v1::Allocation& allocation) {
  return state_copies_on(plan, {allocation.first_rank(), allocation.first_rank() + allocation.rank_count()});
}

int64_t free_snapshot_bytes(const Capacity& capacity) {
  return std::max<int64_t>(0, std::min(capacity.snapshot_bytes, capacity.memory_bytes));
}

std::string reserve_staging(const v1::Plan& plan, const std::vector<v1::Allocation>& allocations,
                            CapacityByNode& capacities, v1::HostMemory& memory) {
  for (const v1::Allocation& allocation : allocations) {
    const int64_t bytes = (*memory.mutable_staging_bytes())[allocation.node()] =
        needs_of(plan, allocation).staging;
    if (bytes <= capacities.at(allocation.node()).memory_bytes) continue;
    memory.clear_staging_bytes();
    return fmt::format("{} cannot spare {} for a copy", allocation.node(), format_size(bytes));
  }
  for (const auto& node : memory.staging_bytes()) capacities.at(node.first).memory_bytes -= node.second;
  return "";
}

const Capacity* other_node_with_most_memory(const CapacityByNode& capacities, const std::string& node,
                                            int64_t least_bytes) {
  const Capacity* best = nullptr;
  for (const auto& [name, capacity] : capacities) {
    if (name != node &&
        free_snapshot_bytes(capacity) >= (best != nullptr ? free_snapshot_bytes(*best) + 1 : least_bytes))
      best = &capacity;
  }
  return best;
}

std::string reserve_snapshots(const v1::Plan& plan, const std::vector<v1::Allocation>& allocations,
                              const CapacityByNode& capacities, bool is_program, HostMemoryPlan& result) {
  v1::HostMemory& memory = result.memory;
  auto& bytes = *memory.mutable_snapshot_bytes();
  for (size_t index = 0; index < allocations.size(); ++index) {
    const std::string& node = allocations[index].node();
    // A user program's worker reserves memory for its snapshots later, once their size is known.
    const StateCopies needs = is_program ? StateCopies() : needs_of(plan, allocations[index]);
    bytes[node] += needs.snapshots;
    const Capacity* other =
        allocations.size() > 1
            ? &capacities.at(allocations[(index + 1) % allocations.size()].node())
            : other_node_with_most_memory(capacities, node, std::max<int64_t>(1, needs.on_another_node));
    if ((needs.on_another_node == 0 && !is_program) || other == nullptr) continue;
    bytes[other->node] += needs.on_another_node;
    v1::SnapshotHolder& holder = (*memory.mutable_copy_to())[node];
    holder.set_node(other->node);
    holder.set_address(other->snapshot_address);
  }
  for (const v1::Allocation& allocation : allocations) {
    const int64_t needed = bytes[allocation.node()];
    const Capacity& capacity = capacities.at(allocation.node());
    if (needed <= free_snapshot_bytes(capacity)) continue;
    memory.clear_snapshot_bytes();
    memory.clear_copy_to();
    result.short_node = capacity.node;
    return fmt::format(
        "they need {} on {}, where {} leaves {}", format_size(needed), capacity.node,
        capacity.snapshot_bytes <= capacity.memory_bytes ? "--snapshot-memory" : "the ranks' memory",
        format_size(free_snapshot_bytes(capacity)));
  }
  return "";
}

HostMemoryPlan plan_host_memory(const v1::Job& job, const v1::Plan& plan,
                                const std::vector<v1::Allocation>& allocations,
                                const std::vector<Capacity>& capacities) {
  HostMemoryPlan result;
  const Task& task = task_of(job);
  if (!task.trains && !task.takes_snapshots) return result;
  CapacityByNode left;
  for (const Capacity& capacity : eligible(job, capacities)) left[capacity.node] = capacity;
  for (const v1::Allocation& allocation : allocations)
    left.at(allocation.node()).memory_bytes -= allocation.rank_count() * host_bytes_per_rank(job, plan);
  if (task.trains) result.why_no_staging = reserve_staging(plan, allocations, left, result.memory);
  if (wants_snapshots(job))
    result.why_no_snapshots = reserve_snapshots(plan, allocations, left, task.runs_user_program, result);
  return result;
}

}  // namespace

Placement place_attempt(const v1::Job& job, const v1::Plan& plan, const PlansBySize& plans,
                        const std::vector<Capacity>& usable, const std::vector<Capacity>& capacities,
                        const std::vector<v1::Allocation>& before) {
  std::optional<std::vector<v1::Allocation>> allocations = place(job, plan, usable);
  if (!allocations) return {};

  const int size = ranks_in(*allocations);
  const bool is_own_size = size == Mesh::of(plan).size();
  if (!is_own_size && !plans.contains(size)) return {.unplanned_size = size};
  const v1::Plan& sized = is_own_size ? plan : plans.at(size);
  if (!before.empty()) {
    const std::vector<v1::Allocation> wanted =
        is_own_size ? before : match_model_shards(plan, before, sized, *allocations, usable);
    allocations = place_as_before(job, plan, wanted, usable).value_or(*allocations);
  }
  const HostMemoryPlan host = plan_host_memory(job, sized, *allocations, capacities);
  if (host.why_no_snapshots.empty() || job.fault_tolerance().snapshot_every_steps() == 0)
    return {*allocations, sized, host};

  std::vector<Capacity> others = usable;
  std::erase_if(others, [&](const Capacity& capacity) { return capacity.node == host.short_node; });
  Placement placement = place_attempt(job, plan, plans, others, capacities, before);
  if (placement.allocations.empty() && placement.unplanned_size == 0) placement.host = host;
  return placement;
}

}  // namespace tlcoord
