#include "worker/daemon/session_processes.h"

#include "common/base/host.h"
#include "common/base/log_file.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int64_t kErrorBytes = 1024;

}  // namespace

void SessionProcesses::start(const v1::SessionOrders& orders, const std::map<RankKey, RankProcess>& ranks) {
  std::erase_if(relays_, [](const auto& entry) { return entry.second.is_done(); });
  v1::SessionData first;
  *first.mutable_start() = orders;
  Descriptor socket;
  try {
    File log = File::in_memory("a session's errors");
    Launch launch{.arguments = {sibling_program("tlkeeper"), "session", orders.attempt().job()},
                  .environment = inherited_environment(),
                  .output = log.fd(),
                  .errors = log.fd()};
    if (orders.has_unpack()) work_folder_.ensure_exists();
    if (orders.has_exec()) {
      const auto rank = ranks.find({AttemptKey::of(orders.attempt()), orders.exec().rank()});
      if (rank == ranks.end()) throw Error("rank {} is not running", orders.exec().rank());
      rank->second.describe_surroundings(*first.mutable_start()->mutable_exec(), launch);
    }
    custody_.enrol(launch, orders.unix_user());
    pid_t pid = 0;
    socket = spawn_with_channel(launch, pid);
    processes_.emplace(pid, Process{orders.id(), std::move(log)});
  } catch (const Error& error) {
    if (orders.has_unpack()) return node_.session_ended(orders.id(), one_line(error.what()), Clock::now());
    first.mutable_end()->set_exit_code(kExitFailed);
    first.mutable_end()->set_error(one_line(error.what()));
  }
  relays_.try_emplace(orders.id(), access_, orders, std::move(first), std::move(socket));
}

void SessionProcesses::end(int64_t id) { relays_.erase(id); }

bool SessionProcesses::bury(const ChildExit& exit) {
  const auto entry = processes_.extract(exit.pid);
  if (!entry) return false;
  const auto& [id, log] = entry.mapped();
  std::optional<std::string> error = "";
  if (exit.code == kExitNoAccess) {
    error.reset();
  } else if (exit.signal != 0) {
    error = "its process was killed by " + signal_name(exit.signal);
  } else if (exit.code != 0) {
    error = one_line(fmt::format("{} (code {})", tail_of_log(log.fd(), kErrorBytes), exit.code));
  }
  node_.session_ended(id, error, Clock::now());
  if (id < 0) end(id);
  return true;
}

}  // namespace tlcoord
