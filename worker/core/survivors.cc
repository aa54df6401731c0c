#include "worker/core/survivors.h"

#include <algorithm>
#include <functional>

namespace tlcoord {
namespace {

// A survivor that has missed an attempt may hold outdated state.
bool is_next_or_same(const v1::RankStart& last, const v1::RankStart& other) {
  const int later = other.attempt().number() - last.attempt().number();
  return has_same_place(last, other) && (later == 0 || later == 1);
}

}  // namespace

void Survivors::add(v1::RankStart start) {
  const SpareKey key = SpareKey::of(start);
  survivors_[key] = {std::move(start)};
}

void Survivors::keep_only(const std::set<std::string>& jobs) {
  for (auto& [key, survivor] : survivors_) {
    if (!jobs.contains(key.job)) dismiss(key, survivor);
  }
}

bool Survivors::make_way_for(const std::vector<v1::RankStart>& ranks_here) {
  bool is_clear = true;
  for (auto& [key, survivor] : survivors_) {
    if (std::ranges::none_of(ranks_here, std::bind_front(is_next_or_same, survivor.start)))
      dismiss(key, survivor);
    is_clear &= !survivor.is_dismissed;
  }
  return is_clear;
}

void Survivors::carry_over(const v1::RankStart& start) {
  const auto found = survivors_.find(SpareKey::of(start));
  if (found != survivors_.end() && is_next_or_same(found->second.start, start)) found->second.start = start;
}

bool Survivors::holds_gpu(const std::string& selector) const {
  return std::ranges::any_of(survivors_, [&](const auto& entry) {
    const v1::RankStart& start = entry.second.start;
    return !start.gpus().empty() && start.gpus(start.local_rank()) == selector;
  });
}

void Survivors::dismiss(const SpareKey& key, Survivor& survivor) {
  if (!std::exchange(survivor.is_dismissed, true)) to_kill_.push_back(key);
}

}  // namespace tlcoord
