#pragma once

#include "common/plan/pieces.h"
#include "proto/snapshot.pb.h"

namespace tlcoord {

// A rank writes one snapshot while it keeps the one before, so that some step is always covered.
inline constexpr int kSnapshotSlots = 2;

// A rank's share of a snapshot. Each node keeps all of the state that it has, so that a restart on the same
// nodes needs no network, and its replicas share the writing.
struct SnapshotPart {
  int cell = 0;  // the rank's place in tp × pp
  int part = 0;
  int parts = 1;
  bool needs_copy = false;  // no other node has this cell
};

SnapshotPart snapshot_part(const Mesh& mesh, int rank, Range ranks_of_node);

// The rank's layout, in which it owns the pieces of that part.
ParameterLayout lay_out_snapshot(v1::Plan plan, const SnapshotPart& part);

// The most that a shard of all of the layout's weights and moments takes.
int64_t shard_bytes(const ParameterLayout& layout);

bool is_kept(const v1::SnapshotShard& shard, const v1::SnapshotLease& lease);

}  // namespace tlcoord
