#pragma once

#include "worker/daemon/warm_processes.h"

namespace tlcoord {

// The processes of Node's survivors. Their exits are passed to `node`.
class SurvivorProcesses : public WarmProcesses {
 public:
  explicit SurvivorProcesses(Node& node) : node_(node) {}

  void add(const SpareKey& key, RankProcess process) { processes_.emplace(key, std::move(process)); }
  void kill(const SpareKey& key);

  // Returns whether the process was a survivor.
  bool bury(const ChildExit& exit);

 private:
  Node& node_;
};

}  // namespace tlcoord
