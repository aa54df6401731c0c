#include "coordinator/core/survivors.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/plan/mesh.h"
#include "common/plan/zero.h"
#include "coordinator/core/root_cause.h"

namespace tlcoord {

namespace {

// The place of an allocation's first rank within a replica, its ZeRO group and its ep group, and its size.
auto part_of_model(const v1::Plan& plan, const v1::Allocation& allocation) {
  const Coordinate at = Mesh::of(plan).coordinate_of(allocation.first_rank());
  return std::tuple(at[Axis::kPp], at[Axis::kTp], data_place(plan, at).shard,
                    at[Axis::kDp] % expert_ranks(plan), allocation.rank_count());
}

}  // namespace

bool is_warm_on(const v1::AttemptRecord& attempt, const std::string& node) {
  return std::ranges::any_of(attempt.ranks(), [&](const v1::RankReport& rank) {
    const v1::Allocation& allocation = allocation_of(attempt, rank.rank());
    if (allocation.node() != node) return false;
    // On a CPU, the engine starts anywhere in milliseconds.
    return rank.exit().has_survivor() || (rank.spare().is_ready() && !allocation.gpu_ids().empty());
  });
}

std::vector<v1::Allocation> match_model_shards(const v1::Plan& plan_before,
                                               const std::vector<v1::Allocation>& before,
                                               const v1::Plan& next_plan, std::vector<v1::Allocation> next,
                                               const std::vector<Capacity>& usable) {
  std::multimap<decltype(part_of_model(plan_before, before[0])), const v1::Allocation*> unmatched;
  for (const v1::Allocation& old : before) {
    if (std::ranges::count(usable, old.node(), &Capacity::node) > 0)
      unmatched.emplace(part_of_model(plan_before, old), &old);
  }
  for (v1::Allocation& allocation : next) {
    allocation.clear_node();
    const auto [first, end] = unmatched.equal_range(part_of_model(next_plan, allocation));
    if (first == end) continue;
    allocation.set_node(first->second->node());
    *allocation.mutable_gpu_ids() = first->second->gpu_ids();
    unmatched.erase(first);
  }
  return next;
}

bool survivors_hold_state(const v1::AttemptRecord& attempt, const std::vector<v1::Allocation>& next) {
  std::set<std::string> nodes;
  for (const v1::Allocation& allocation : next) nodes.insert(allocation.node());
  std::map<int64_t, std::set<uint64_t>> model_shards;  // by step
  for (const v1::RankReport& rank : attempt.ranks()) {
    const v1::Survivor& survivor = rank.exit().survivor();
    if (survivor.step() == 0 || !nodes.contains(allocation_of(attempt, rank.rank()).node())) continue;
    model_shards[survivor.step()].insert(survivor.model_shard());
    if (std::ssize(model_shards[survivor.step()]) == survivor.model_shards()) return true;
  }
  return false;
}

}  // namespace tlcoord
