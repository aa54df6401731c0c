#pragma once

#include <functional>
#include <vector>

#include "common/base/process.h"
#include "coordinator/cli/client.h"
#include "coordinator/server/server.h"

namespace tlcoord {

// The CPU slots for each of `workers` workers, so that the job needs them all.
std::vector<int> slots_for_workers(const v1::Job& job, int workers);

// `tlcoord run`'s cluster: the ordinary coordinator in this process, and ordinary workers as its children.
// Use it from the main thread, before any other thread starts.
class PrivateCluster {
 public:
  explicit PrivateCluster(const std::vector<int>& slots);
  ~PrivateCluster();

  // Returns the job's final status. Ctrl-C or SIGTERM cancels the job.
  v1::JobStatus run(const v1::Job& job, const std::function<void(const v1::JobStatus&)>& on_change);

 private:
  struct Worker {
    std::string name;
    int slots = 0;
    pid_t pid = 0;
  };

  void start(Worker& worker);
  void restart_killed_workers();
  void wait_for_workers();

  SignalQueue signals_;
  StopRequest stop_;
  TemporaryFolder folder_;
  Server server_;
  Client client_;
  std::vector<Worker> workers_;
};

}  // namespace tlcoord
