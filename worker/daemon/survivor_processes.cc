#include "worker/daemon/survivor_processes.h"

#include <csignal>

namespace tlcoord {

void SurvivorProcesses::kill(const SpareKey& key) {
  v1::Stop order;
  order.set_signal(SIGKILL);
  processes_.at(key).stop(order);
}

bool SurvivorProcesses::bury(const ChildExit& exit) {
  const std::optional<SpareKey> key = key_of(exit.pid);
  if (!key) return false;
  node_.survivor_exited(*key);
  processes_.erase(*key);
  return true;
}

}  // namespace tlcoord
