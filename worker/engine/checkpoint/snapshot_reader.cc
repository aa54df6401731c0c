#include "worker/engine/checkpoint/snapshot_reader.h"

#include <mutex>

#include <fcntl.h>
#include "worker/channel/snapshot_client.h"

namespace tlcoord {
namespace {

// Connections to one worker: as many as there are threads reading from it at once.
class ClientPool {
 public:
  ClientPool(v1::SnapshotHolder holder, std::string key, std::stop_token abort)
      : holder_(std::move(holder)), key_(std::move(key)), abort_(std::move(abort)) {}

  void fetch(const v1::SnapshotShard& shard, Range part, const ShardSource::Consume& consume) {
    std::unique_ptr<SnapshotClient> client = take_idle();
    if (!client) client = std::make_unique<SnapshotClient>(holder_, shard.attempt().job(), key_, abort_);
    client->fetch(shard, part, ShardSource::kBlockBytes, consume);
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(client));
  }

 private:
  std::unique_ptr<SnapshotClient> take_idle() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return nullptr;
    std::unique_ptr<SnapshotClient> client = std::move(idle_.back());
    idle_.pop_back();
    return client;
  }

  v1::SnapshotHolder holder_;
  std::string key_;
  std::stop_token abort_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<SnapshotClient>> idle_;
};

class RemoteShard final : public ShardSource {
 public:
  RemoteShard(std::shared_ptr<ClientPool> holder, v1::SnapshotShard shard, std::string name)
      : holder_(std::move(holder)), shard_(std::move(shard)), name_(std::move(name)) {}

  std::string name() const override { return name_; }
  int64_t size() const override { return shard_.bytes(); }
  void read(Range part, const Consume& consume) override { holder_->fetch(shard_, part, consume); }

 private:
  std::shared_ptr<ClientPool> holder_;
  v1::SnapshotShard shard_;
  std::string name_;
};

}  // namespace

std::vector<std::unique_ptr<ShardSource>> open_snapshot(const v1::SnapshotOrders& orders,
                                                        const std::stop_token& abort) {
  std::vector<std::unique_ptr<ShardSource>> sources;
  std::map<std::string, std::shared_ptr<ClientPool>> holders;
  for (const v1::ShardLocation& location : orders.resume_from()) {
    const v1::SnapshotShard& shard = location.shard();
    const std::string name = fmt::format("rank {}'s shard on {}", shard.rank(), location.holder().node());
    if (location.inherited() != 0) {
      sources.push_back(
          map_shard(File::adopt(Descriptor(fcntl(location.inherited(), F_DUPFD_CLOEXEC, 0)), name)));
      continue;
    }
    std::shared_ptr<ClientPool>& holder = holders[location.holder().node()];
    if (!holder) holder = std::make_shared<ClientPool>(location.holder(), orders.key(), abort);
    sources.push_back(std::make_unique<RemoteShard>(holder, shard, name));
  }
  return sources;
}

Manifest manifest_in(const SafetensorsIndex& shard, const std::string& name, int64_t step) {
  Manifest manifest =
      parse_manifest(shard.metadata.contains(kManifestKey) ? shard.metadata.at(kManifestKey) : "", name);
  if (manifest.step != step) throw DamagedCheckpoint("{} is of step {}", name, manifest.step);
  return manifest;
}

SnapshotReader::SnapshotReader(const v1::SnapshotOrders& orders, const std::stop_token& abort) {
  for (std::unique_ptr<ShardSource>& source : open_snapshot(orders, abort)) {
    const std::string name = source->name();
    manifest_ = manifest_in(shards_.add(std::move(source)), name, orders.resume_from(0).shard().step());
  }
}

}  // namespace tlcoord
