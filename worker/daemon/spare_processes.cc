#include "worker/daemon/spare_processes.h"

#include <csignal>
#include "common/base/log.h"

namespace tlcoord {

void SpareProcesses::start(const v1::RankStart& start) {
  const SpareKey key = SpareKey::of(start);
  try {
    std::optional<File> errors;
    if (start.engine_spare() == v1::ENGINE_SPARE_NONE) errors = File::in_memory("a spare's errors");
    processes_.try_emplace(key, start, custody_, File::in_memory("a spare's output"), std::move(errors),
                           std::vector<SharedFile>(), gpus_of_node_);
  } catch (const Error& error) {
    log::warning("a spare for {} could not be started: {}", key.job, error.what());
    node_.spare_exited(key);
  }
}

// A keeper cleans up and exits when its channel closes. The engine has nothing to clean up.
void SpareProcesses::dismiss(const SpareKey& key) {
  if (const std::optional<RankProcess> spare = take(key))
    kill(spare->pid(), spare->is_keeper() ? SIGCONT : SIGKILL);
}

void SpareProcesses::add_interests(std::vector<pollfd>& interests) const {
  for (const auto& [key, process] : processes_) interests.push_back(process.interest());
}

void SpareProcesses::listen() {
  for (auto& [key, process] : processes_) {
    for (const v1::FromRank& message : process.pump()) {
      // So that no report calls a spare ready before its memory is counted.
      if (message.is_spare_ready()) node_.saw_spare_memory(key, process.resident_bytes());
      node_.heard_from_spare(key, message);
    }
  }
}

void SpareProcesses::measure_memory() {
  for (const auto& [key, process] : processes_) node_.saw_spare_memory(key, process.resident_bytes());
}

bool SpareProcesses::bury(const ChildExit& exit) {
  const std::optional<SpareKey> key = key_of(exit.pid);
  if (!key) return false;
  node_.spare_exited(*key);
  processes_.erase(*key);
  return true;
}

}  // namespace tlcoord
