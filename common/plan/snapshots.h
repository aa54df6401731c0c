#pragma once

#include "common/plan/ownership.h"
#include "proto/plan.proto.h"
#include "proto/snapshot.proto.h"

namespace tlcoord {

// A rank writes one snapshot while it keeps the one before, so that some step is always covered.
inline constexpr int kSnapshotSlots = 2;

// A rank's part of a snapshot. Each node keeps a full copy of the model shards that its ranks hold, so that a
// restart on the same nodes needs no network. The node's replicas split the writing between them.
struct SnapshotPart {
  int model_shard = 0;  // the rank's place in tp × pp; or where replicas differ, the rank itself
  int model_shards = 1;
  int part = 0;
  int parts = 1;
  bool needs_copy = false;  // no other node has this model shard
};

SnapshotPart snapshot_part(const v1::Plan& plan, int rank, Range ranks_of_node);

// The host memory that one node's ranks take for copies of their state, in bytes.
struct StateCopies {
  int64_t staging = 0;  // for writing a checkpoint in the background
  int64_t snapshots = 0;
  int64_t on_another_node = 0;
};
StateCopies state_copies_on(const v1::Plan& plan, Range ranks_of_node);

// What the rank writes for that part.
Ownership snapshot_ownership(v1::Plan plan, int rank, const SnapshotPart& part);

bool is_kept(const v1::SnapshotShard& shard, const v1::SnapshotLease& lease);

}  // namespace tlcoord
