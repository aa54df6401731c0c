#pragma once

#include <csignal>

#include "tests/support/scripts.h"

namespace tlcoord::test {

// Kills a rank of a job of four, and then a node. With only its snapshots to go on from, the job must end
// with the bits of an undisturbed run.
inline void check_recovery_from_rank_and_node(const Words& layout) {
  const JobFolder job;
  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b", "c"}) cluster.start_worker(name, 2);
  const Words settings =
      Words{kEndless, "data.validation=null", "fault_tolerance={snapshot_every: 1, warm_restart: false}"} +
      layout;
  const std::string id = cluster.submit(job, settings);
  const pid_t rank = cluster.running(id)["ranks"][1]["pid"];
  require_more_steps(job);
  kill(rank, SIGKILL);
  const std::string node = cluster.running(id, 1)["ranks"][0]["node"];
  require_more_steps(job);
  cluster.worker(node).signal(SIGKILL);
  CHECK_THAT(cluster.running(id, 2)["notices"].dump(), has("resuming from the snapshot"));
  require_more_steps(job);
  cluster.call({"cancel", id});
  cluster.finish(id);
  CHECK(std::ssize(job.lines()) <= job.last_step() + 2);
  check_as_if_undisturbed(job, settings);
}

}  // namespace tlcoord::test
