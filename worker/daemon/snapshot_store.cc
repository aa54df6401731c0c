#include "worker/daemon/snapshot_store.h"

#include <sys/eventfd.h>

#include <thread>

#include "common/base/units.h"
#include "common/plan/snapshots.h"
#include "common/spec/task.h"
#include "proto/job.proto.h"
#include "worker/channel/link_check.h"
#include "worker/channel/rank_channel.h"

namespace tlcoord {

SnapshotStore::SnapshotStore(int64_t limit_bytes)
    : limit_bytes_(limit_bytes), changed_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

void SnapshotStore::note_change() const { eventfd_write(fd(), 1); }

std::optional<std::vector<v1::SnapshotShard>> SnapshotStore::take_news() {
  const std::lock_guard lock(mutex_);
  if (eventfd_t changes = 0; eventfd_read(fd(), &changes) != 0) return std::nullopt;
  std::vector<v1::SnapshotShard> whole;
  for (const auto& [key, slot] : slots_) {
    if (slot.shard.step() > 0) whole.push_back(slot.shard);
  }
  return whole;
}

void SnapshotStore::keep(std::vector<v1::SnapshotLease> leases, const std::vector<v1::RankStart>& starting) {
  const std::lock_guard lock(mutex_);
  leases_ = std::move(leases);
  for (const v1::RankStart& start : starting) {
    if (task_of(start.job()).runs_user_program && start.snapshots().takes_snapshots())
      recycle_slot_for(start);
  }
  std::vector<SharedFile> unwanted;
  std::erase_if(slots_, [&](const auto& entry) {
    if (is_leased(entry.second.shard)) return false;
    unwanted.push_back(entry.second.file);
    return true;
  });
  if (unwanted.empty()) return;
  note_change();
  // Freeing gigabytes takes seconds, so do it on another thread, where it cannot delay the heartbeats.
  std::thread([files = std::move(unwanted)] {}).detach();
}

void SnapshotStore::recycle_slot_for(const v1::RankStart& start) {
  const auto old = std::ranges::find_if(slots_, [&](const auto& entry) {
    const Slot& slot = entry.second;
    return slot.shard.attempt().job() == start.attempt().job() && slot.shard.rank() == start.rank() &&
           slot.shard.step() > 0 && !is_leased(slot.shard) && slot.file.use_count() == 1;
  });
  if (old == slots_.end()) return;
  v1::SnapshotShard empty;
  *empty.mutable_attempt() = start.attempt();
  empty.set_rank(start.rank());
  slots_[key_for(empty)] = {empty, old->second.file};
  slots_.erase(old);
  note_change();
}

bool SnapshotStore::is_leased(const v1::SnapshotShard& shard) const {
  return std::any_of(leases_.begin(), leases_.end(),
                     [&](const v1::SnapshotLease& lease) { return is_kept(shard, lease); });
}

void SnapshotStore::set_link_key(const std::string& key) {
  const std::lock_guard lock(mutex_);
  link_key_ = key;
}

std::string SnapshotStore::key_of(const std::string& job) const {
  const std::lock_guard lock(mutex_);
  if (job == kLinkCheckName) return link_key_;
  for (const v1::SnapshotLease& lease : leases_) {
    if (lease.attempt().job() == job) return lease.key();
  }
  return "";
}

std::vector<SharedFile> SnapshotStore::equip(v1::RankStart& start) {
  std::vector<SharedFile> files;
  v1::SnapshotShard empty;
  *empty.mutable_attempt() = start.attempt();
  empty.set_rank(start.rank());
  for (int slot = 0; slot < kSnapshotSlots && start.snapshots().takes_snapshots(); ++slot) {
    empty.set_slot(slot);
    const std::lock_guard lock(mutex_);
    files.push_back(open_slot(empty));
  }
  lend(*start.mutable_snapshots(), files);
  return files;
}

void SnapshotStore::lend(v1::SnapshotOrders& orders, std::vector<SharedFile>& files) const {
  for (v1::ShardLocation& location : *orders.mutable_resume_from()) {
    // The rank fetches any others through the snapshot port. A warm process gets two logs in the same
    // message.
    if (files.size() + 2 >= kMaxPassedDescriptors) return;
    if (SharedFile file = find(location.shard())) {
      location.set_inherited(kFirstSnapshotDescriptor + static_cast<int>(files.size()));
      files.push_back(std::move(file));
    }
  }
}

// Slots of the job's earlier attempts count as free, since the snapshot that it resumed from will soon be
// dropped.
int64_t SnapshotStore::free_bytes_for(const v1::SnapshotShard& shard) const {
  const AttemptKey own = AttemptKey::of(shard.attempt());
  int64_t free_bytes = limit_bytes_;
  for (const auto& [key, slot] : slots_) {
    const bool is_earlier = key.first.attempt.job == own.job && key.first.attempt != own;
    if (!is_earlier && key != key_for(shard)) free_bytes -= std::max(slot.shard.bytes(), slot.reserved_bytes);
  }
  return free_bytes;
}

bool SnapshotStore::reserve(v1::SnapshotShard shard) {
  const std::lock_guard lock(mutex_);
  std::vector<Slot*> own;
  for (int number = 0; number < kSnapshotSlots; ++number) {
    shard.set_slot(number);
    const auto found = slots_.find(key_for(shard));
    if (found == slots_.end() || shard.bytes() > free_bytes_for(shard)) {
      for (Slot* slot : own) slot->reserved_bytes = 0;
      return false;
    }
    found->second.reserved_bytes = shard.bytes();
    own.push_back(&found->second);
  }
  return true;
}

SharedFile SnapshotStore::begin_copy(v1::SnapshotShard shard) {
  shard.set_step(0);
  const std::lock_guard lock(mutex_);
  if (!is_leased(shard) || shard.slot() < 0 || shard.slot() >= kSnapshotSlots)
    throw Error("it keeps no snapshots for attempt {}", shard.attempt().number());
  if (shard.bytes() < 0 || shard.bytes() > free_bytes_for(shard))
    throw Error("its --snapshot-memory is only {}", format_size(limit_bytes_));
  note_change();
  return open_slot(shard);
}

SharedFile SnapshotStore::open_slot(const v1::SnapshotShard& shard) {
  const auto found = slots_.find(key_for(shard));
  SharedFile file = found != slots_.end() ? found->second.file
                                          : std::make_shared<File>(File::in_memory("tlcoord-snapshot"));
  slots_[key_for(shard)] = {shard, file};
  return file;
}

void SnapshotStore::label(const v1::SnapshotShard& shard) {
  const std::lock_guard lock(mutex_);
  if (const auto found = slots_.find(key_for(shard)); found != slots_.end()) found->second.shard = shard;
  note_change();
}

SharedFile SnapshotStore::find(const v1::SnapshotShard& shard) const {
  const std::lock_guard lock(mutex_);
  const auto found = slots_.find(key_for(shard));
  const bool is_there =
      found != slots_.end() && shard.step() > 0 && found->second.shard.step() == shard.step();
  return is_there ? found->second.file : nullptr;
}

}  // namespace tlcoord
