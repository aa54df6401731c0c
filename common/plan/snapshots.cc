#include "common/plan/snapshots.h"

#include <map>
#include "common/plan/settings.h"
#include "proto/attempt.proto.h"

namespace tlcoord {

SnapshotPart snapshot_part(const v1::Plan& plan, int rank, Range ranks_of_node) {
  const Mesh mesh = Mesh::of(plan);
  if (replicas_differ(plan)) return {.model_shard = rank, .model_shards = mesh.size(), .needs_copy = true};
  const Coordinate at = mesh.coordinate_of(rank);
  SnapshotPart part{.model_shard = at[Axis::kPp] * mesh.size(Axis::kTp) + at[Axis::kTp],
                    .model_shards = mesh.size(Axis::kTp) * mesh.size(Axis::kPp),
                    .parts = 0};
  for (auto other = static_cast<int>(ranks_of_node.begin); other < ranks_of_node.end; ++other) {
    const Coordinate there = mesh.coordinate_of(other);
    if (there[Axis::kPp] != at[Axis::kPp] || there[Axis::kTp] != at[Axis::kTp]) continue;
    if (other == rank) part.part = part.parts;
    ++part.parts;
  }
  part.needs_copy = part.parts == data_ranks(plan);
  return part;
}

StateCopies state_copies_on(const v1::Plan& plan, Range ranks_of_node) {
  const Mesh mesh = Mesh::of(plan);
  const int alike = replicas_differ(plan) ? 1 : data_ranks(plan);
  std::map<std::pair<int, int>, int> holders;  // on this node, by stage and TP rank
  StateCopies copies;
  for (auto rank = static_cast<int>(ranks_of_node.begin); rank < ranks_of_node.end; ++rank) {
    const Coordinate at = mesh.coordinate_of(rank);
    const int64_t state = plan.stages(at[Axis::kPp]).memory().state();
    const int so_far = alike == 1 ? 1 : ++holders[{at[Axis::kPp], at[Axis::kTp]}];
    copies.staging += ceil_div(state, alike);
    if (so_far == 1) copies.snapshots += kSnapshotSlots * state;
    if (so_far == alike) copies.on_another_node += kSnapshotSlots * state;
  }
  return copies;
}

Ownership snapshot_ownership(v1::Plan plan, int rank, const SnapshotPart& part) {
  Coordinate at = Mesh::of(plan).coordinate_of(rank);
  if (replicas_differ(plan)) return ownership_of(plan, lay_out_parameters(plan, at), at);
  // Ownership is divided as if the replicas on this node were the only ones. The offsets stay those of the
  // real layout.
  ParameterLayout layout = lay_out_parameters(plan, at);
  at[Axis::kDp] = part.part;
  at[Axis::kCp] = 0;
  plan.set_dp(part.parts);
  plan.clear_cp();
  const ParameterLayout on_node = lay_out_parameters(plan, at);
  for (size_t i = 0; i < layout.shards.size(); ++i) layout.shards[i].owned = on_node.shards[i].owned;
  return ownership_of(plan, layout, at);
}

bool is_kept(const v1::SnapshotShard& shard, const v1::SnapshotLease& lease) {
  const v1::AttemptId& writer = shard.attempt();
  if (writer.cluster() != lease.attempt().cluster() || writer.job() != lease.attempt().job()) return false;
  return writer.number() == lease.attempt().number() ||
         (writer.number() == lease.resumed_attempt() && shard.step() == lease.resumed_step() &&
          shard.step() > 0);
}

}  // namespace tlcoord
