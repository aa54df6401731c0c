#pragma once

#include <optional>

#include "proto/snapshot.proto.h"
#include "worker/channel/secure_stream.h"

namespace tlcoord {

// A rank's connection to the snapshot port of a worker. Its errors name that node.
class SnapshotClient {
 public:
  SnapshotClient(v1::SnapshotHolder holder, const std::string& job, const std::string& key,
                 const std::stop_token& abort = {});

  // Returns once the worker has all of it.
  void store(const v1::SnapshotShard& shard, const File& content);
  // Hands over `part` in order, in blocks of `block_bytes` and then the remainder.
  void fetch(const v1::SnapshotShard& shard, Range part, int64_t block_bytes,
             const std::function<void(std::string_view)>& consume);

 private:
  void naming_holder(const std::function<void()>& work) const;
  void expect_consent();

  v1::SnapshotHolder holder_;
  std::optional<SecureStream> stream_;
};

}  // namespace tlcoord
