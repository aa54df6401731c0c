#include "worker/core/spares.h"

#include <algorithm>
#include <functional>
#include <utility>
#include "proto/job.proto.h"
#include "proto/job/command.proto.h"

namespace tlcoord {

bool has_same_place(const v1::RankStart& one, const v1::RankStart& other) {
  return one.attempt().cluster() == other.attempt().cluster() && SpareKey::of(one) == SpareKey::of(other) &&
         std::ranges::equal(one.gpus(), other.gpus());
}

// Dismisses the spares whose expected start meets the condition.
void Spares::dismiss_if(const std::function<bool(const v1::RankStart&)>& condition) {
  std::erase_if(spares_, [&](const auto& entry) {
    if (!condition(entry.second.start)) return false;
    dismissed_.push_back(entry.first);
    return true;
  });
}

void Spares::ask_for(v1::RankStart start) {
  const SpareKey key = SpareKey::of(start);
  spares_.try_emplace(key, Spare{std::move(start)});
}

void Spares::keep_only(const std::set<std::string>& jobs) {
  dismiss_if([&](const v1::RankStart& start) { return !jobs.contains(start.attempt().job()); });
}

void Spares::free_gpus_except_for(const std::vector<v1::RankStart>& ranks) {
  dismiss_if([&](const v1::RankStart& start) {
    return start.engine_spare() == v1::ENGINE_SPARE_WITH_GPU_CONTEXT &&
           std::ranges::none_of(ranks, std::bind_front(has_same_place, start));
  });
}

void Spares::use_for(const v1::RankStart& start) {
  const auto entry = spares_.extract(SpareKey::of(start));
  if (!entry) return;
  const v1::RankStart& expected = entry.mapped().start;
  if (!has_same_place(expected, start) ||
      expected.job().command().workdir() != start.job().command().workdir())
    dismissed_.push_back(entry.key());
}

void Spares::set_ready(const SpareKey& key, bool is_ready) {
  if (const auto found = spares_.find(key); found != spares_.end())
    found->second.status.set_is_ready(is_ready);
}

bool Spares::saw_memory(const SpareKey& key, int64_t bytes) {
  const auto found = spares_.find(key);
  if (found == spares_.end()) return true;
  found->second.status.set_resident_bytes(bytes);
  int64_t total = 0;
  for (const auto& [other, spare] : spares_) total += spare.status.resident_bytes();
  if (total <= limit_bytes_) return true;
  spares_.erase(found);
  dismissed_.push_back(key);
  return false;
}

void Spares::decide(std::vector<v1::RankStart>& start, std::vector<SpareKey>& dismiss) {
  dismiss = std::exchange(dismissed_, {});
  for (auto& [key, spare] : spares_) {
    if (!std::exchange(spare.is_started, true)) start.push_back(spare.start);
  }
}

std::optional<v1::SpareStatus> Spares::status_of(const SpareKey& key) const {
  const auto found = spares_.find(key);
  return found != spares_.end() ? std::optional(found->second.status) : std::nullopt;
}

}  // namespace tlcoord
