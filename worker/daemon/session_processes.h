#pragma once

#include <map>

#include "worker/core/node.h"
#include "worker/daemon/rank_process.h"
#include "worker/daemon/session_relay.h"
#include "worker/daemon/work_folder.h"

namespace tlcoord {

// The tlkeeper processes that serve sessions, each as its job's user.
class SessionProcesses {
 public:
  SessionProcesses(Node& node, const Custody& custody, WorkFolder& work_folder, Access access)
      : node_(node), custody_(custody), work_folder_(work_folder), access_(std::move(access)) {}

  void start(const v1::SessionOrders& orders, const std::map<RankKey, RankProcess>& ranks);
  // Its process sees its input end, and exits.
  void end(int64_t id);

  bool has(pid_t pid) const { return processes_.contains(pid); }
  // Returns false for a process that serves no session.
  bool bury(const ChildExit& exit);

 private:
  struct Process {
    int64_t id;
    File log;
  };

  Node& node_;
  const Custody& custody_;
  WorkFolder& work_folder_;
  Access access_;
  std::map<pid_t, Process> processes_;
  std::map<int64_t, SessionRelay> relays_;  // each outlives its process, to deliver the last of its output
};

}  // namespace tlcoord
