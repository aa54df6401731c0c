#include "worker/channel/snapshot_client.h"

namespace tlcoord {

SnapshotClient::SnapshotClient(v1::SnapshotHolder holder, const std::string& job, const std::string& key,
                               const std::stop_token& abort)
    : holder_(std::move(holder)) {
  naming_holder([&] { stream_.emplace(HostPort::parse(holder_.address(), "its address"), job, key, abort); });
}

void SnapshotClient::store(const v1::SnapshotShard& shard, const File& content) {
  v1::SnapshotRequest request;
  *request.mutable_shard() = shard;
  request.set_is_copy(true);
  naming_holder([&] {
    stream_->send(request);
    expect_consent();
    stream_->send(content, {0, shard.bytes()});
    expect_consent();
  });
}

void SnapshotClient::fetch(const v1::SnapshotShard& shard, Range part, int64_t block_bytes,
                           const std::function<void(std::string_view)>& consume) {
  v1::SnapshotRequest request;
  *request.mutable_shard() = shard;
  request.set_begin(part.begin);
  request.set_end(part.end);
  naming_holder([&] {
    stream_->send(request);
    expect_consent();
  });
  std::string block;
  for (int64_t at = part.begin; at < part.end; at += block_bytes) {
    block.resize(std::min(block_bytes, part.end - at));
    naming_holder([&] { stream_->receive(block.data(), std::ssize(block)); });
    consume(block);
  }
}

void SnapshotClient::expect_consent() {
  v1::SnapshotReply reply;
  stream_->receive(reply);
  if (!reply.refusal().empty()) throw Error("{}", reply.refusal());
}

void SnapshotClient::naming_holder(const std::function<void()>& work) const {
  try {
    work();
  } catch (const Error& error) {
    throw Error("the worker on {} ({}): {}", holder_.node(), holder_.address(), error.what());
  }
}

}  // namespace tlcoord
