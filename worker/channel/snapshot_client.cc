#include "worker/channel/snapshot_client.h"

namespace tlcoord {

SnapshotClient::SnapshotClient(v1::SnapshotHolder holder, const std::string& job, const std::string& key)
    : holder_(std::move(holder)) {
  naming_holder([&] { stream_.emplace(HostPort::parse(holder_.address(), "its address"), job, key); });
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

std::string_view SnapshotClient::fetch(const v1::SnapshotShard& shard, Range part) {
  if (part.empty()) return {};
  v1::SnapshotRequest request;
  *request.mutable_shard() = shard;
  request.set_begin(part.begin);
  request.set_end(part.end);
  fetched_.resize(part.size());
  naming_holder([&] {
    stream_->send(request);
    expect_consent();
    stream_->receive(fetched_.data(), part.size());
  });
  return fetched_;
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
