// Finds a dead worker before the heartbeat timeout. A worker counts as dead when all three of these hold:
//  - its stream to the coordinator has closed;
//  - ranks on other nodes have lost their connections, and no rank's failure explains that;
//  - its snapshot port refuses connections, although it accepted a probe when the worker joined. Without
//    that first probe, a firewall that always rejects the coordinator would look like a dead worker.
//
// The job then restarts without the node. The node itself is declared lost only after the heartbeat timeout,
// so a restart still waits for it if it may hold the only copy of a snapshot.

#include "coordinator/core/cluster.h"
#include "coordinator/core/root_cause.h"

namespace tlcoord {

void Cluster::probe_missing_nodes(const Job& job, Effects& effects) {
  if (!job.holds_slots() || !has_lost_a_peer(job.record().attempt())) return;
  for (const v1::Allocation& allocation : job.record().attempt().allocations()) {
    if (!allocation.lost_reason().empty()) continue;
    KnownNode& node = nodes_.by_name.at(allocation.node());
    if (node.connected || !node.was_port_open || std::exchange(node.is_being_probed, true)) continue;
    effects.probes.push_back(
        {allocation.node(), allocation.incarnation(), snapshot_address(node.record.info())});
  }
}

void Cluster::probed(const PortProbe& probe, PortState state, Time now, Effects& effects) {
  const auto found = nodes_.by_name.find(probe.node);
  if (found == nodes_.by_name.end()) return;
  KnownNode& node = found->second;
  node.is_being_probed = false;
  if (node.record.info().incarnation() != probe.incarnation) return;
  node.was_port_open |= state == PortState::kOpen;
  if (state != PortState::kRefusing || !node.was_port_open || node.connected) return;
  for (const auto& [sequence, job] : engaged_) {
    if (job->has_ranks_on(probe.node) && has_lost_a_peer(job->record().attempt()))
      job->lose_node(probe.node,
                     "its worker's port refuses connections, and its ranks' connections were reset", now,
                     effects);
  }
  schedule(now, effects);
}

}  // namespace tlcoord
