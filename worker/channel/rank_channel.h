#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/base/process.h"
#include "proto/rank.proto.h"

namespace tlcoord {

// Where tlrank finds its snapshot slots, if it takes snapshots.
inline constexpr int kFirstSnapshotDescriptor = kChannelDescriptor + 1;

// The most descriptors that one message brings. Linux allows 253.
inline constexpr size_t kMaxPassedDescriptors = 250;

// The snapshot files that a new process has inherited: its slots, and then the shards that it resumes from.
std::vector<Descriptor> inherited_snapshot_files(const v1::SnapshotOrders& orders);

// For a process that was already running, whose start brings two logs and then the snapshot files. Makes the
// logs its standard output and error, and returns the snapshot files.
std::vector<Descriptor> take_over_logs(std::vector<Descriptor> passed);

// The socket that tlrank and tlkeeper inherit from their worker.
class RankChannel {
 public:
  // Throws an InputError if no worker started this process.
  explicit RankChannel(std::string_view program);

  // False once the worker is gone.
  bool is_open() const { return is_open_; }
  void send(const v1::FromRank& message);  // from any thread
  // Nothing if the time runs out or the worker is gone.
  std::optional<v1::ToRank> receive(std::optional<Milliseconds> timeout = std::nullopt);
  // The file descriptors that have arrived with the messages so far.
  std::vector<Descriptor> take_descriptors() { return std::exchange(descriptors_, {}); }

 private:
  std::atomic<bool> is_open_ = true;
  std::mutex sending_;
  std::string received_;
  std::vector<Descriptor> descriptors_;
};

}  // namespace tlcoord
