#include "worker/keeper/stop_signals.h"

#include "common/base/process_table.h"
#include "common/base/text.h"
#include "worker/keeper/python_stacks.h"

namespace tlcoord {
namespace {

bool is_multiprocessing_child(const Descendant& process) {
  if (!catches_signal(process.parent, kDumpSignal)) return false;
  const std::vector<std::string> words = command_line_of(process.pid);
  return words == command_line_of(process.parent) ||
         join(words, " ").find("from multiprocessing.") != std::string::npos;
}

void stop(pid_t pid, int signal) {
  kill(pid, signal);
  kill(pid, SIGCONT);  // a suspended process could not act on the first signal
}

}  // namespace

void StopSignals::send(int signal) {
  signal_ = signal;
  spared_.clear();
  const std::vector<Descendant> processes = descendants_in_session();
  for (const Descendant& process : processes) {
    if (signal != SIGKILL && is_multiprocessing_child(process)) spared_.insert(process.pid);
  }
  for (const Descendant& process : processes) {
    if (!spared_.contains(process.pid)) stop(process.pid, signal);
  }
}

void StopSignals::follow_up(bool has_program_ended) {
  // A shell's background jobs ignore SIGINT.
  if (signal_ == SIGINT && has_program_ended) return send(SIGTERM);
  if (spared_.empty()) return;
  for (const Descendant& process : descendants_in_session()) {
    if (!is_multiprocessing_child(process) && spared_.erase(process.pid) > 0) stop(process.pid, SIGTERM);
  }
}

}  // namespace tlcoord
