#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "coordinator/core/cluster_view.h"
#include "coordinator/core/queue.h"

namespace tlcoord {

// Decides which waiting job starts on which nodes, and which worker runs each prepare or save step. An object
// makes one pass at one instant, and nothing carries over to the next pass.
//
// It reads the cluster only through a ClusterView, and changes only the jobs that it is handed and `effects`.
// The policy:
// - Jobs are considered in the order of queue.h.
// - All of a job's ranks start together, and no CPU slot or GPU is given out twice.
// - A job that does not fit makes room by preemption if it can. It then has a claim on the devices that will
//   be free, so neither its victims nor later jobs take them.
// - Any other job that has to wait reserves the nodes that it would use, so later jobs cannot starve it. They
//   may still start on other nodes.
// - After a failure, the engine's ranks keep their places, so that survivors can go on with their state.
// - A job keeps off the node where a failure began if it fits elsewhere, unless the node has warm processes
//   for it and the failure is not a repeat.
// - A job whose only snapshot may be on an unreachable node waits until that node returns or is declared
//   lost, unless its survivors hold the state.
// - A job that has to wait to restart gets its snapshot saved as a checkpoint meanwhile.
// - Elastic jobs grow only while no job waits for devices and not soon after they were shrunk, at most one in
//   a pass.
//
// The caller must make another pass whenever jobs or nodes change, and at `next_pass_ms`.
class Scheduler {
 public:
  // `make_key` returns a new random secret. A job that is given an attempt or an errand is added to
  // `engaged`.
  Scheduler(ClusterView cluster, EngagedJobs& engaged, const std::function<std::string()>& make_key, Time now,
            Effects& effects)
      : cluster_(cluster), engaged_(engaged), make_key_(make_key), now_(now), effects_(effects) {}

  // Starts each waiting job that can start, and records in each of the others why it waits.
  void schedule(Ranking ranking);

  // Begins the save step of a job that is ending or waiting, if it needs one and a worker can run it.
  void save_if_needed(Job& job);

  // Whether a job has started under a quota while others wait. That may have put its owner's other jobs over
  // the quota.
  bool is_ranking_outdated() const { return has_started_under_quota_ && is_anyone_waiting_; }

  // The Unix time at which a job's back-off or retry delay ends, if this pass met one.
  std::optional<int64_t> next_pass_ms() const { return next_pass_ms_; }

 private:
  // Devices that are being freed for a waiting job.
  struct Claim {
    const Job* job;
    std::vector<v1::Allocation> allocations;
  };

  void advance(const RankedJob& entry);
  void prepare(Job& job);
  void wait_for_plan(Job& job);
  void consider(const RankedJob& entry);
  // Returns false if the job cannot start and nothing is being freed for it.
  bool try_to_start(const RankedJob& entry);
  bool make_room(const RankedJob& entry, const v1::Job& spec);
  bool start_unless_snapshot_is_unreachable(Job& job, const Placement& placement);
  Placement avoid_failed_nodes(const Job& job, const v1::Job& spec, Placement placement,
                               const std::vector<Capacity>& usable, const std::vector<Capacity>& free) const;
  v1::Job limited_to_quota(const RankedJob& entry) const;
  std::vector<Capacity> unclaimed(const Job& job, Releases releases) const;
  std::vector<Capacity> usable_now(const Job& job, std::vector<Capacity> free) const;
  int effort_of_a_placement() const { return static_cast<int>(1 + idle_.size() + engaged_.size()); }
  void grow_one_elastic_job();
  void reserve_nodes_for(const v1::Job& spec, const v1::Plan& plan, const std::vector<Capacity>& free);
  void request_pass_at(int64_t time_ms);

  ClusterView cluster_;
  EngagedJobs& engaged_;
  const std::function<std::string()>& make_key_;
  Time now_;
  Effects& effects_;
  Ranking ranking_;
  std::vector<Capacity> idle_;
  std::set<std::string> reserved_nodes_;
  std::vector<Claim> claims_;
  std::map<std::string, const Job*> blocked_shapes_;  // the first job of each shape that could not start
  bool are_errand_runners_busy_ = false;
  int placements_ = 0;  // jobs for which one was tried
  bool has_started_any_ = false;
  bool has_started_under_quota_ = false;
  bool is_anyone_waiting_ = false;  // for devices or workers
  std::optional<int64_t> next_pass_ms_;
};

}  // namespace tlcoord
