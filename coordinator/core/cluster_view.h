#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/job.h"
#include "coordinator/core/node_table.h"

namespace tlcoord {

// The jobs that have an attempt or an errand, by sequence. Only they concern the nodes, however long the
// queue is.
using EngagedJobs = std::map<int64_t, Job*>;

// Running jobs, each with how many of its first ranks it is taken to keep.
using Releases = std::map<const Job*, int>;

// Takes what the job's ranks would use out of `capacities`.
void subtract_allocations(const v1::Job& job, const v1::Plan& plan,
                          const std::vector<v1::Allocation>& allocations, std::vector<Capacity>& capacities);

// Read-only questions about capacity and snapshots: all that the scheduler can learn of the cluster. The view
// copies nothing, so each answer reflects the jobs that have been started so far.
class ClusterView {
 public:
  ClusterView(const std::string& cluster_id, const NodeTable& nodes, const std::map<int64_t, Job>& jobs,
              const EngagedJobs& engaged)
      : cluster_id_(cluster_id), nodes_(nodes), jobs_(jobs), engaged_(engaged) {}

  // Null for a node that has been removed.
  const KnownNode* find_node(const std::string& name) const {
    return nodes_.by_name.contains(name) ? &node(name) : nullptr;
  }
  const v1::NodeInfo& node_info(const std::string& name) const { return node(name).record.info(); }

  // See NodeTable.
  std::vector<Capacity> idle_capacities() const { return nodes_.idle_capacities(); }
  int64_t capacity_version() const { return nodes_.capacity_version; }
  // What the connected nodes have left now. Whatever `ignored_job` holds counts as free.
  std::vector<Capacity> free_capacities(const Job* ignored_job = nullptr) const;
  // What they will have once `releases` have been given up, and their health checks are over.
  std::vector<Capacity> future_capacities(const Job* ignored_job, const Releases& releases) const;
  std::vector<v1::Allocation> allocations_on(const std::string& name) const;
  // Who holds the devices that the job could use, with the largest holder first.
  std::vector<v1::Holder> holders_for(const v1::Job& job) const;
  // The nodes that the job could use if they were not drained or set aside.
  std::vector<std::string> drained_nodes(const v1::Job& job) const;

  // The nodes that may run the job's prepare or save step, with drained nodes last.
  std::vector<const KnownNode*> errand_runners(const Job& job) const;
  // How many prepare and save steps each node is running.
  std::map<std::string, int> errands_by_node() const;

  // The shards of the job's newest complete snapshot, or none.
  std::vector<v1::ShardLocation> newest_snapshot(const Job& job) const;
  // A node that may hold part of the job's snapshot, and is neither connected nor declared lost. Just after
  // the coordinator restarts, that is every node that has not reported yet.
  std::optional<std::string> unreachable_snapshot_holder(const Job& job) const;
  // Whether the job may still read snapshot shards from this node, to resume or to write a checkpoint.
  bool needs_shards_on(const Job& job, const std::string& name) const;

 private:
  const KnownNode& node(const std::string& name) const { return nodes_.by_name.at(name); }
  int64_t program_snapshot_bytes(const std::string& name, const Job* ignored_job) const;

  const std::string& cluster_id_;
  const NodeTable& nodes_;
  const std::map<int64_t, Job>& jobs_;  // by sequence
  const EngagedJobs& engaged_;
};

}  // namespace tlcoord
