#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "common/base/files.h"
#include "proto/rank.proto.h"
#include "proto/snapshot.proto.h"
#include "worker/core/rank_key.h"

namespace tlcoord {

using SharedFile = std::shared_ptr<File>;

// The snapshots that this worker holds, in files in memory that outlive their writers. Safe from any thread.
class SnapshotStore {
 public:
  explicit SnapshotStore(int64_t limit_bytes);

  int fd() const { return changed_.get(); }  // readable when there is a new list
  // The shards that are whole, if that has changed since the last call.
  std::optional<std::vector<v1::SnapshotShard>> take_news();

  // Frees every slot that no lease covers. A user program's rank in `starting` reuses one such slot of its
  // job instead, since page faults on fresh memory would make its first snapshot several times slower.
  void keep(std::vector<v1::SnapshotLease> leases, const std::vector<v1::RankStart>& starting = {});
  // The key for kLinkCheckName.
  void set_link_key(const std::string& key);
  std::string key_of(const std::string& job) const;  // "" without a lease

  // The files that the rank inherits: its own slots, and then the local shards that it resumes from. Records
  // their descriptors in `start`.
  std::vector<SharedFile> equip(v1::RankStart& start);

  // Adds to `files` the shards of `orders` that this worker holds.
  void lend(v1::SnapshotOrders& orders, std::vector<SharedFile>& files) const;

  // Reserves `shard.bytes` in each of a rank's slots, and returns false if they do not fit. It is for user
  // programs, whose snapshot size no plan gives.
  bool reserve(v1::SnapshotShard shard);
  // Empties a slot for another node's copy. Throws if there is no lease or too little memory.
  SharedFile begin_copy(v1::SnapshotShard shard);
  // States what a slot holds now.
  void label(const v1::SnapshotShard& shard);
  // Null unless the slot holds a complete shard of exactly that step.
  SharedFile find(const v1::SnapshotShard& shard) const;

 private:
  using SlotKey = std::pair<RankKey, int>;
  struct Slot {
    v1::SnapshotShard shard;
    SharedFile file;
    int64_t reserved_bytes = 0;
  };

  static SlotKey key_for(const v1::SnapshotShard& shard) {
    return {{AttemptKey::of(shard.attempt()), shard.rank()}, shard.slot()};
  }
  void recycle_slot_for(const v1::RankStart& start);
  bool is_leased(const v1::SnapshotShard& shard) const;
  int64_t free_bytes_for(const v1::SnapshotShard& shard) const;
  SharedFile open_slot(const v1::SnapshotShard& shard);
  void note_change() const;

  int64_t limit_bytes_;
  Descriptor changed_;
  mutable std::mutex mutex_;
  std::vector<v1::SnapshotLease> leases_;
  std::string link_key_;
  std::map<SlotKey, Slot> slots_;
};

}  // namespace tlcoord
