#include "worker/channel/snapshot_copier.h"

namespace tlcoord {

void SnapshotCopier::copy(const v1::SnapshotShard& shard, const File& content) {
  if (!orders_.has_copy_to() || Clock::now() < retry_at_) return;
  try {
    if (!client_) client_.emplace(orders_.copy_to(), shard.attempt().job(), orders_.key(), abort_);
    client_->store(shard, content);
    failures_ = 0;
  } catch (const Error& error) {
    client_.reset();
    retry_at_ = Clock::now() + Milliseconds(250 << std::min(failures_, 10));
    // Warn only at the second failure in a row. A single one is normal when a node is lost, just before the
    // job moves.
    if (++failures_ == 2 && !abort_.stop_requested())
      notify_(fmt::format("warning: the snapshots on {} have no second copy: {}", node_, error.what()));
  }
}

}  // namespace tlcoord
