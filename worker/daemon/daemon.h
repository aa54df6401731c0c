#pragma once

#include <string>

#include "common/base/address.h"
#include "common/base/process.h"
#include "common/base/time.h"

namespace tlcoord {

struct DaemonOptions {
  fs::path config;
  fs::path state_dir;
  fs::path work_dir;  // empty: a folder under /var/tmp
  fs::path check_script;
  bool skips_checks = false;
  std::string name;
  std::string advertise;  // empty: the address on the route to the coordinator
  int cpu_slots = 0;
  Milliseconds orphan_timeout{};
  Milliseconds linger{};
  int64_t snapshot_memory_bytes = 0;
  int64_t spare_memory_bytes = 0;
  bool shares_input = false;
  std::optional<Account> run_as;
  std::optional<HostPort> http;
};

// Serves until SIGTERM or SIGINT, then lets the ranks save and stop. A second Ctrl-C ends them at once.
// Call it from the main thread.
// Returns true if it has left on SIGUSR1, for its service manager to start it again.
bool run_daemon(const DaemonOptions& options);

}  // namespace tlcoord
