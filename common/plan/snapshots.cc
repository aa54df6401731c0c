#include "common/plan/snapshots.h"

namespace tlcoord {

SnapshotPart snapshot_part(const Mesh& mesh, int rank, Range ranks_of_node) {
  const int cells = mesh.tp * mesh.pp;
  const auto before = static_cast<int>((rank - ranks_of_node.begin) / cells);
  const auto parts = static_cast<int>(before + ceil_div(ranks_of_node.end - rank, cells));
  return {.cell = rank % cells, .part = before, .parts = parts, .needs_copy = parts == mesh.dp};
}

ParameterLayout lay_out_snapshot(v1::Plan plan, const SnapshotPart& part) {
  Coordinate at = Mesh::of(plan).coordinate_of(part.cell);
  at.dp = part.part;
  plan.set_dp(part.parts);
  return lay_out_parameters(plan, at);
}

int64_t shard_bytes(const ParameterLayout& layout) {
  constexpr int64_t kHeaderBytesPerPiece = 1024;
  return 3 * layout.elements * int64_t{sizeof(float)} + kHeaderBytesPerPiece * std::ssize(layout.pieces);
}

bool is_kept(const v1::SnapshotShard& shard, const v1::SnapshotLease& lease) {
  const v1::AttemptId& writer = shard.attempt();
  if (writer.cluster() != lease.attempt().cluster() || writer.job() != lease.attempt().job()) return false;
  return writer.number() == lease.attempt().number() ||
         (writer.number() == lease.resumed_attempt() && shard.step() == lease.resumed_step() &&
          shard.step() > 0);
}

}  // namespace tlcoord
