#include "worker/daemon/survivor_processes.h"

#include <algorithm>
#include <csignal>

namespace tlcoord {

void SurvivorProcesses::kill(const SpareKey& key) {
  v1::Stop order;
  order.set_signal(SIGKILL);
  processes_.at(key).stop(order);
}

std::optional<RankProcess> SurvivorProcesses::take(const SpareKey& key) {
  auto entry = processes_.extract(key);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

bool SurvivorProcesses::has(pid_t pid) const {
  return std::ranges::any_of(processes_, [&](const auto& entry) { return entry.second.pid() == pid; });
}

bool SurvivorProcesses::bury(const ChildExit& exit) {
  const auto found =
      std::ranges::find_if(processes_, [&](const auto& entry) { return entry.second.pid() == exit.pid; });
  if (found == processes_.end()) return false;
  node_.survivor_exited(found->first);
  processes_.erase(found);
  return true;
}

}  // namespace tlcoord
