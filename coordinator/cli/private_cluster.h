#pragma once

#include <functional>
#include <vector>

#include "common/base/gpus.h"
#include "coordinator/cli/attendance.h"
#include "coordinator/server/server.h"

namespace tlcoord {

struct Offer {
  int cpu_slots = 0;
  std::optional<std::vector<std::string>> gpus;  // unset: CUDA_VISIBLE_DEVICES stays as it is
  bool shares_input = false;                     // its programs may read our standard input
};

// What each of `workers` workers offers, so that the job needs them all. `gpus` is empty for a job on CPUs.
std::vector<Offer> offers_for_workers(const v1::Job& job, int workers, const std::vector<Gpu>& gpus);

// `tlcoord run`'s cluster: the ordinary coordinator in this process, and ordinary workers as its children.
// Use it from the main thread, before any other thread starts.
class PrivateCluster {
 public:
  explicit PrivateCluster(const std::vector<Offer>& offers);
  ~PrivateCluster();

  Server& server() { return server_; }

  // Returns the job's final status. Ctrl-C or SIGTERM cancels the job.
  v1::JobStatus run(const v1::Job& job,
                    const std::function<v1::JobStatus(Client&, const std::string& id)>& follow);

 private:
  struct Worker {
    std::string name;
    Offer offer;
    pid_t pid = 0;
  };

  void start(Worker& worker);
  void restart_killed_workers();
  void wait_for_workers();

  Attendance attendance_;
  TemporaryFolder folder_;
  Server server_;
  Client client_;
  std::vector<Worker> workers_;
};

}  // namespace tlcoord
