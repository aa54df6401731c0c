#pragma once

#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <thread>

#include "worker/channel/rank_channel.h"
#include "worker/engine/runtime/rank.h"

namespace tlcoord {

// A rank's end of the socket that it inherits from its worker. It serves one attempt after another. A thread
// of its own listens, so that an abort arrives whatever the rank is doing.
class WorkerChannel final : public Supervisor {
 public:
  // `start` is the process's first message. Construct it before any other thread starts.
  WorkerChannel(RankChannel& channel, v1::RankStart start);

  // Of the current attempt.
  const v1::RankStart& start() const { return start_; }
  SnapshotFiles& snapshot_files() { return snapshot_files_; }
  std::stop_token abort_token() const { return abort_.get_token(); }

  // Each of these tells the worker that the process is idle, and returns once it has been given a rank.
  void wait_as_spare();
  void wait_as_survivor(const v1::Survivor& survivor);

  KeyValues exchange(const KeyValues& puts, const std::vector<std::string>& wants,
                     std::optional<Milliseconds> timeout) override;
  void report(const v1::Progress& progress) override;
  void notify(const std::string& notice) override;
  void announce(const v1::SnapshotShard& shard) override;
  void catch_stop_signal() override;
  bool stop_requested() const override;
  void give_up(const std::exception& error) override;

  // Tells the worker where this rank is among its collectives, for as long as the result lives.
  std::jthread follow(const Groups& groups);

  [[noreturn]] void leave(v1::ExitReason::Kind kind, const std::string& message,
                          v1::ExitReason exit_reason = {});

 private:
  struct NextStart {
    v1::RankStart start;
    std::vector<Descriptor> files;  // two logs, and then the snapshot files
    std::stop_source abort;
  };

  void listen(std::stop_source abort);
  void await_next_start();
  void take_snapshot_files(std::vector<Descriptor> files);
  void send_exit_reason(v1::ExitReason::Kind kind, const std::string& message,
                        v1::ExitReason exit_reason = {});
  void send_to_worker(const v1::FromRank& message);

  RankChannel& channel_;
  v1::RankStart start_;
  SnapshotFiles snapshot_files_;
  std::stop_source abort_;

  // What the listening thread has received.
  std::mutex mutex_;
  std::condition_variable_any has_news_;
  std::optional<KeyValues> rendezvous_values_;
  std::optional<NextStart> next_start_;
};

}  // namespace tlcoord
