#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "worker/core/node.h"
#include "worker/daemon/rank_process.h"

namespace tlcoord {

// Processes that wait to be given a rank: what spares and survivors have in common.
class WarmProcesses {
 public:
  std::optional<RankProcess> take(const SpareKey& key) {
    auto entry = processes_.extract(key);
    return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
  }

  bool has(pid_t pid) const { return key_of(pid).has_value(); }

 protected:
  std::optional<SpareKey> key_of(pid_t pid) const {
    const auto found =
        std::ranges::find(processes_, pid, [](const auto& entry) { return entry.second.pid(); });
    return found != processes_.end() ? std::optional(found->first) : std::nullopt;
  }

  std::map<SpareKey, RankProcess> processes_;
};

}  // namespace tlcoord
