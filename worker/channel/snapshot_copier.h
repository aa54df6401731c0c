#pragma once

#include "common/base/notify.h"
#include "common/base/time.h"
#include "proto/rank.proto.h"
#include "worker/channel/snapshot_client.h"

namespace tlcoord {

// Sends a rank's snapshots to the node that keeps their second copy. After a failure it skips copies for a
// while, since a node that does not answer must not hold up every snapshot.
class SnapshotCopier {
 public:
  SnapshotCopier(const v1::RankStart& start, Notify notify, std::stop_token abort = {})
      : orders_(start.snapshots()),
        node_(start.node()),
        notify_(std::move(notify)),
        abort_(std::move(abort)) {}

  // Does nothing if the attempt has no such node.
  void copy(const v1::SnapshotShard& shard, const File& content);

 private:
  v1::SnapshotOrders orders_;
  std::string node_;
  Notify notify_;
  std::stop_token abort_;
  std::optional<SnapshotClient> client_;
  Time retry_at_;
  int failures_ = 0;
};

}  // namespace tlcoord
