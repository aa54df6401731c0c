#pragma once

#include <csignal>

#include <fstream>
#include "common/base/text.h"
#include "tests/support/catch.h"
#include "tests/support/programs.h"

namespace tlcoord::test {

inline std::vector<pid_t> pids_of(const Json& status) {
  std::vector<pid_t> pids;
  for (const Json& rank : status["ranks"]) pids.push_back(rank["pid"]);
  return pids;
}

inline std::vector<pid_t> children_of(const Process& worker) {
  std::vector<pid_t> pids;
  std::ifstream listed(fmt::format("/proc/{0}/task/{0}/children", worker.pid()));
  for (pid_t pid = 0; listed >> pid;) pids.push_back(pid);
  return pids;
}

inline bool all_sleep(const std::vector<pid_t>& pids) {
  return std::ranges::all_of(pids, [](pid_t pid) { return process_state(pid) == 'S'; });
}

// Returns the final status, after some more steps.
inline Json stop_job(const TestCluster& cluster, const std::string& id, const JobFolder& job) {
  require_more_steps(job);
  cluster.call({"cancel", id});
  return cluster.finish(id);
}

// Kills a rank of attempt 0. All others must go on in their processes, from where the notice says.
inline void check_survival(const TestCluster& cluster, const std::string& id, const JobFolder& job,
                           int victim, const std::string& notice = "surviving rank") {
  std::vector<pid_t> others = pids_of(cluster.running(id));
  const pid_t killed = others[victim];
  others.erase(others.begin() + victim);
  require_more_steps(job);
  // An abort that came during the all-reduce that ends a step could leave no step whole.
  suspend(killed);
  eventually("the others to wait for it", [&] { return all_sleep(others); });
  kill(killed, SIGKILL);

  const Json status = cluster.running(id, 1);
  std::vector<pid_t> after = pids_of(status);
  after.erase(after.begin() + victim);
  CHECK(after == others);
  CHECK((status["failures"].size() == 1 && status["failures"][0]["rank"] == victim));
  CHECK_THAT(status["notices"].dump(), has(notice));
}

}  // namespace tlcoord::test
