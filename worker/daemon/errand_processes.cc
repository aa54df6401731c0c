#include "worker/daemon/errand_processes.h"

#include "common/base/log.h"
#include "common/base/text.h"

namespace tlcoord {

void ErrandProcesses::start(v1::Errand errand) {
  const AttemptKey key = AttemptKey::of(errand.id());
  try {
    std::vector<SharedFile> files;
    if (errand.has_save()) snapshots_.lend(*errand.mutable_save()->mutable_snapshots(), files);
    processes_.try_emplace(key, errand, custody_, files);
    if (errand.has_check()) {
      log::info("checking this node's health");
    } else {
      log::info("{} {}", errand.has_prepare() ? "preparing" : "saving", key.job);
    }
  } catch (const Error& error) {
    node_.errand_exited(key, one_line(fmt::format("a process could not be started: {}", error.what())));
  }
}

void ErrandProcesses::kill(const AttemptKey& key) {
  v1::Stop order;
  order.set_signal(SIGKILL);
  if (auto entry = processes_.extract(key)) entry.mapped().stop(order);
}

bool ErrandProcesses::has(pid_t pid) const {
  return std::ranges::any_of(processes_, [&](const auto& entry) { return entry.second.pid() == pid; });
}

void ErrandProcesses::add_interests(std::vector<pollfd>& interests) const {
  for (const auto& [key, process] : processes_) interests.push_back(process.interest());
}

void ErrandProcesses::listen() {
  for (auto& [key, process] : processes_) {
    for (const v1::FromRank& message : process.pump()) node_.heard_from_errand(key, message.errand());
  }
}

void ErrandProcesses::bury(const ChildExit& exit) {
  const auto found =
      std::ranges::find_if(processes_, [&](const auto& entry) { return entry.second.pid() == exit.pid; });
  if (found == processes_.end()) return;
  listen();
  const std::string how = exit.signal != 0 ? signal_name(exit.signal) : fmt::format("code {}", exit.code);
  node_.errand_exited(found->first, one_line(trim(fmt::format("its process ended with {}. {}", how,
                                                              found->second.describe(exit).log_tail()))));
  processes_.erase(found);
}

}  // namespace tlcoord
