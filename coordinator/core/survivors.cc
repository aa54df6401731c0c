#include "coordinator/core/survivors.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/spec/task.h"
#include "coordinator/core/root_cause.h"

namespace tlcoord {

bool is_warm_on(const v1::JobRecord& record, const std::string& node) {
  const v1::AttemptRecord& attempt = record.attempt();
  return std::ranges::any_of(attempt.ranks(), [&](const v1::RankReport& rank) {
    if (task_of(record.job()).runs_user_program) return rank.spare().is_ready();
    const v1::Allocation& allocation = allocation_of(attempt, rank.rank());
    if (allocation.node() != node) return false;
    // On a CPU, the engine starts anywhere in milliseconds.
    return rank.exit().has_survivor() || (rank.spare().is_ready() && !allocation.gpu_ids().empty());
  });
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
