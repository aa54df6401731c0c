#include "worker/engine/checkpoint/snapshot_reader.h"

#include "worker/channel/snapshot_client.h"

namespace tlcoord {
namespace {

class RemoteShard final : public ShardSource {
 public:
  RemoteShard(std::shared_ptr<SnapshotClient> holder, v1::SnapshotShard shard, std::string name)
      : holder_(std::move(holder)), shard_(std::move(shard)), name_(std::move(name)) {}

  std::string name() const override { return name_; }
  int64_t size() const override { return shard_.bytes(); }
  std::string_view read(Range part) override { return holder_->fetch(shard_, part); }

 private:
  std::shared_ptr<SnapshotClient> holder_;
  v1::SnapshotShard shard_;
  std::string name_;
};

}  // namespace

SnapshotReader::SnapshotReader(const v1::SnapshotOrders& orders) {
  std::map<std::string, std::shared_ptr<SnapshotClient>> holders;
  for (const v1::ShardLocation& location : orders.resume_from()) {
    const v1::SnapshotShard& shard = location.shard();
    const std::string name = fmt::format("rank {}'s shard on {}", shard.rank(), location.holder().node());
    std::unique_ptr<ShardSource> source;
    if (location.inherited() != 0) {
      source = map_shard(File::adopt(Descriptor(location.inherited()), name));
    } else {
      std::shared_ptr<SnapshotClient>& holder = holders[location.holder().node()];
      if (!holder)
        holder = std::make_shared<SnapshotClient>(location.holder(), shard.attempt().job(), orders.key());
      source = std::make_unique<RemoteShard>(holder, shard, name);
    }
    manifest_ = parse_manifest(shards_.add(std::move(source)).metadata[kManifestKey], name);
    if (manifest_.step != shard.step()) throw DamagedCheckpoint("{} is of step {}", name, manifest_.step);
  }
}

}  // namespace tlcoord
