#pragma once

#include "common/weights/shards.h"
#include "proto/snapshot.pb.h"

namespace tlcoord {

// The snapshot that an attempt resumes from. What this node's worker holds is mapped; the rest is fetched
// from other workers as it is read.
class SnapshotReader {
 public:
  explicit SnapshotReader(const v1::SnapshotOrders& orders);

  const Manifest& manifest() const { return manifest_; }
  const ShardSet& shards() const { return shards_; }

 private:
  Manifest manifest_;
  ShardSet shards_{"the snapshot"};
};

// Each of a snapshot's shards has its manifest under this name in its metadata.
inline constexpr const char* kManifestKey = "manifest";

}  // namespace tlcoord
