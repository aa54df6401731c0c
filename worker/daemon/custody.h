#pragma once

#include <deque>

#include "common/base/process.h"
#include "worker/daemon/cgroups.h"

namespace tlcoord {

// What a worker knows about all the processes under it, beyond each rank's own.
class Custody {
 public:
  // Ends whatever an earlier start of this worker left running, and returns once it is gone.
  Custody(const fs::path& state_dir, std::optional<Account> account, bool shares_input);

  // Marks the process so that a restarted worker can find and kill it, and sets the user that it runs as: the
  // job's `unix_user`, else that of --run-as. Throws an InputError if the worker cannot or must not become
  // that user.
  void enrol(Launch& launch, const std::string& unix_user) const;
  std::shared_ptr<RankCgroup> make_cgroup_for_rank() { return cgroups_.make_for_rank(); }
  // The descriptor that users' programs get as their standard input, or -1.
  int programs_input() const { return shares_input_ ? 0 : -1; }

  // Call it about once a second.
  void watch_memory();
  // Whether the kernel's OOM killer has run in the last few seconds.
  bool saw_oom_kill() const;

 private:
  void kill_leftovers() const;

  std::string mark_;
  std::optional<Account> account_;
  bool shares_input_;
  Cgroups cgroups_{"tlcoord-" + mark_};
  std::deque<std::pair<Time, int64_t>> oom_kills_;
};

}  // namespace tlcoord
