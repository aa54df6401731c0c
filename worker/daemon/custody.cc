#include "worker/daemon/custody.h"

#include <unistd.h>

#include <thread>

#include "common/base/hash.h"
#include "common/base/log.h"
#include "common/base/process_table.h"

namespace tlcoord {
namespace {

constexpr const char* kMarkName = "TL_WORKER";

int64_t oom_kills_so_far() { return kernel_counter("/proc/vmstat", "oom_kill"); }

Account account_for_job(const std::string& name) {
  if (geteuid() != 0) throw InputError("the job must run as {}, which takes a worker that is root", name);
  Account account = find_account(name);
  if (account.user == 0)
    throw InputError("the job's user, {}, is root on this node; give its token another --user", name);
  return account;
}

}  // namespace

Custody::Custody(const fs::path& state_dir, std::optional<Account> account, bool shares_input)
    : mark_(
          to_hex(checksum(fs::canonical(state_dir).string() + read_text_file(state_dir / "identity", 1024)))),
      account_(std::move(account)),
      shares_input_(shares_input) {
  adopt_orphans();
  kill_leftovers();
  watch_memory();
}

void Custody::kill_leftovers() const {
  for (int round = 0;
       kill_processes_marked(fmt::format("{}={}", kMarkName, mark_)) > 0 || cgroups_.kill_all(); ++round) {
    if (round % 1000 == 0) log::info("ending the processes that the last start of this worker left");
    std::this_thread::sleep_for(Milliseconds(10));
  }
}

void Custody::enrol(Launch& launch, const std::string& unix_user) const {
  launch.environment[kMarkName] = mark_;
  launch.account = unix_user.empty() ? account_ : account_for_job(unix_user);
  if (const std::optional<Account>& account = launch.account) {
    // Unless the job has set its own.
    const Environment own = current_environment();
    for (const auto& [name, value] :
         {std::pair{"HOME", account->home}, {"USER", account->name}, {"LOGNAME", account->name}}) {
      if (std::string& now = launch.environment[name];
          now.empty() || (own.contains(name) && own.at(name) == now))
        now = value;
    }
  }
  if (launch.cgroup < 0) launch.cgroup = cgroups_.common_members();
}

void Custody::watch_memory() {
  if (!oom_kills_.empty() && seconds_since(oom_kills_.back().first) < 1) return;
  oom_kills_.emplace_back(Clock::now(), oom_kills_so_far());
  if (oom_kills_.size() > 3) oom_kills_.pop_front();
}

bool Custody::saw_oom_kill() const { return oom_kills_so_far() > oom_kills_.front().second; }

}  // namespace tlcoord
