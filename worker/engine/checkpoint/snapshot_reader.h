#pragma once

#include <stop_token>
#include "common/weights/shards.h"
#include "proto/snapshot.proto.h"

namespace tlcoord {

// The shards of `orders.resume_from`. What this node's worker holds is mapped; the rest is fetched from other
// workers as it is read.
std::vector<std::unique_ptr<ShardSource>> open_snapshot(const v1::SnapshotOrders& orders,
                                                        const std::stop_token& abort = {});

// Throws a DamagedCheckpoint unless the shard is of `step`.
Manifest manifest_in(const SafetensorsIndex& shard, const std::string& name, int64_t step);

// The snapshot that an attempt resumes from.
class SnapshotReader {
 public:
  SnapshotReader(const v1::SnapshotOrders& orders, const std::stop_token& abort);

  const Manifest& manifest() const { return manifest_; }
  const ShardSet& shards() const { return shards_; }

 private:
  Manifest manifest_;
  ShardSet shards_{"the snapshot"};
};

// Each of a snapshot's shards has its manifest under this name in its metadata.
inline constexpr const char* kManifestKey = "manifest";

}  // namespace tlcoord
