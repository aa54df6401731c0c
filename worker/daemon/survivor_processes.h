#pragma once

#include <map>
#include <optional>

#include "worker/core/node.h"
#include "worker/daemon/rank_process.h"

namespace tlcoord {

// The processes of Node's survivors. Their exits are passed to `node`.
class SurvivorProcesses {
 public:
  explicit SurvivorProcesses(Node& node) : node_(node) {}

  void add(const SpareKey& key, RankProcess process) { processes_.emplace(key, std::move(process)); }
  void kill(const SpareKey& key);
  std::optional<RankProcess> take(const SpareKey& key);

  bool has(pid_t pid) const;
  // Returns whether the process was a survivor.
  bool bury(const ChildExit& exit);

 private:
  Node& node_;
  std::map<SpareKey, RankProcess> processes_;
};

}  // namespace tlcoord
