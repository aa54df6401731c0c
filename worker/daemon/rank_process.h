#pragma once

#include <poll.h>

#include <vector>

#include "common/base/gpus.h"
#include "common/base/process.h"
#include "proto/control.proto.h"
#include "worker/daemon/custody.h"
#include "worker/daemon/snapshot_store.h"

namespace tlcoord {

// What a worker's children inherit of its environment.
Environment inherited_environment();

// Starts `launch` with a socket as its channel, and returns this side of it.
Descriptor spawn_with_channel(Launch launch, pid_t& pid);

// A running tlrank, tlkeeper or errand, and the socket to it. Nothing here blocks: a frozen rank must not
// stop the heartbeats.
class RankProcess {
 public:
  // `errors` is for a user's program; the engine has one log.
  RankProcess(const v1::RankStart& start, Custody& custody, File log, std::optional<File> errors,
              const std::vector<SharedFile>& snapshots, const std::vector<Gpu>& gpus_of_node);

  // An errand holds no device, and its output is kept only to explain a crash.
  RankProcess(const v1::Errand& errand, const Custody& custody, const std::vector<SharedFile>& snapshots);

  // Gives a rank to a spare or a survivor. Returns false, and takes neither log, if the process has died.
  bool try_promote(const v1::RankStart& start, File& log, std::optional<File>& errors,
                   const std::vector<SharedFile>& snapshots);

  pid_t pid() const { return pid_; }
  bool is_keeper() const { return errors_.has_value(); }
  // Whether a keeper has reported that its program failed.
  bool has_failed() const { return end_ && (end_->code() != 0 || end_->signal() != 0); }
  bool is_suspended() const;
  int64_t resident_bytes() const;
  // resources.memory plus the rank's snapshots, which the node accounts for apart from it. 0: there is no
  // limit.
  int64_t memory_limit() const {
    return memory_bytes_ > 0 ? memory_bytes_ + resumed_bytes_ + snapshot_bytes_ : 0;
  }
  void allow_snapshots(int64_t bytes);
  // A keeper reports this itself, since a worker may lack the right to look into another user's processes.
  int64_t memory_use() const;
  // For `tlcoord exec`: the program's environment and folder, and its cgroup. Throws an Error if it has not
  // started.
  void describe_surroundings(v1::ExecOrders& orders, Launch& launch) const;

  void stop(const v1::Stop& order);
  void pass_on(int signal);

  pollfd interest() const;
  void send(const v1::ToRank& message);
  // Moves what it can in both directions, and returns the messages that have arrived.
  std::vector<v1::FromRank> pump();

  v1::RankExit describe(const ChildExit& exit) const;
  // Set from when the rank leaves its attempt as a survivor until it is promoted.
  const std::optional<v1::Survivor>& survivor() const { return survivor_; }

 private:
  void launch(Launch launch, const Custody& custody, const std::string& unix_user,
              const std::vector<SharedFile>& snapshots, const v1::ToRank& first);
  void flush();

  File log_;
  std::optional<File> errors_;
  std::optional<v1::ProgramEnd> end_;
  std::optional<v1::Survivor> survivor_;
  Descriptor socket_;
  pid_t pid_ = 0;
  pid_t program_pid_ = 0;  // under a keeper
  std::shared_ptr<RankCgroup> cgroup_;
  int64_t memory_bytes_ = 0;
  int64_t resumed_bytes_ = 0;
  int64_t snapshot_bytes_ = 0;
  int64_t reported_memory_use_ = 0;
  v1::ExecOrders surroundings_;
  std::string unsent_;
  std::string received_;
};

}  // namespace tlcoord
