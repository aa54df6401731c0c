#pragma once

#include "worker/core/node.h"
#include "worker/daemon/rank_process.h"

namespace tlcoord {

// The processes of a worker's prepare and save steps. They tell `node` what they find.
class ErrandProcesses {
 public:
  ErrandProcesses(Node& node, const Custody& custody, SnapshotStore& snapshots)
      : node_(node), custody_(custody), snapshots_(snapshots) {}

  void start(v1::Errand errand);
  void kill(const AttemptKey& key);

  bool has(pid_t pid) const;
  void add_interests(std::vector<pollfd>& interests) const;
  void listen();
  // Does nothing for a process that is not an errand.
  void bury(const ChildExit& exit);

 private:
  Node& node_;
  const Custody& custody_;
  SnapshotStore& snapshots_;
  std::map<AttemptKey, RankProcess> processes_;
};

}  // namespace tlcoord
