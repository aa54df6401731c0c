#pragma once

#include "worker/daemon/warm_processes.h"

namespace tlcoord {

// The processes of the spares that Node has asked for. Their messages and exits are passed to `node`.
class SpareProcesses : public WarmProcesses {
 public:
  SpareProcesses(Node& node, Custody& custody, const std::vector<Gpu>& gpus_of_node)
      : node_(node), custody_(custody), gpus_of_node_(gpus_of_node) {}

  void start(const v1::RankStart& start);
  void dismiss(const SpareKey& key);

  void add_interests(std::vector<pollfd>& interests) const;
  void listen();
  void measure_memory();
  // Returns whether the process was a spare.
  bool bury(const ChildExit& exit);

 private:
  Node& node_;
  Custody& custody_;
  const std::vector<Gpu>& gpus_of_node_;
};

}  // namespace tlcoord
