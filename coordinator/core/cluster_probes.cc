// Finds a dead worker before the heartbeat timeout. It takes three signs together: the worker's stream has
// closed, other ranks have lost their connections for no known reason, and the worker's port refuses
// connections. A node that is only slow or cut off shows at most two. A firewall may refuse
// connections too, so the port must have been open to a probe when the worker joined.
//
// Only the attempt gives up on the node. The node itself is not declared lost before the timeout, so a
// restart still waits for a snapshot that may be nowhere else.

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
