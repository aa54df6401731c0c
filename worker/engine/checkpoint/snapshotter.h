#pragma once

#include "common/plan/snapshots.h"
#include "worker/channel/snapshot_copier.h"
#include "worker/engine/checkpoint/background_write.h"
#include "worker/engine/checkpoint/run.h"
#include "worker/engine/checkpoint/shard_writer.h"

namespace tlcoord {

// Copies this rank's part of the state to its worker's memory while the next step runs, and on to another
// node if no other has it.
class Snapshotter {
 public:
  using Announce = std::function<void(const v1::SnapshotShard&)>;

  Snapshotter(const Run& run, Announce announce);

  // Whether the update that ends `step` has to wait, in `await`.
  bool holds_up(int64_t step) const {
    return is_required_after(step) ? write_.is_running() : write_.is_copying();
  }
  void await(int64_t step);

  // This rank's vote on a snapshot of `step`. It says yes only if its previous snapshot is complete. Every
  // rank must say yes, so no rank overwrites its older slot before the newer one is complete everywhere.
  bool is_ready_for(int64_t step);
  // `since` is when the training loop stopped to prepare it.
  void take(int64_t step, Time since);

  // Takes one now, whatever it costs, and waits until it is whole. Returns false if that cannot be done.
  bool take_at_once(int64_t step);

  int64_t newest_step() const { return newest_step_; }
  std::string describe_cost() const;

 private:
  struct Outcome {
    int64_t step = 0;  // 0: it failed
    double seconds = 0;
  };

  bool is_required_after(int64_t step) const { return every_ > 0 && step % every_ == 0; }
  void collect();
  void start_writing(int64_t step);
  void pin_next_slot();
  Outcome write(int slot, const Manifest& manifest, const std::function<void()>& copied);

  const Run& run_;
  const v1::SnapshotOrders& orders_;
  Announce announce_;
  int64_t every_;  // 0: auto
  SnapshotPart part_;
  std::vector<File> slots_;
  ShardWriter writer_;
  int next_slot_ = 0;
  int pinned_slots_ = 0;
  int64_t newest_step_ = 0;

  const Time began_ = Clock::now();
  Time last_taken_ = began_;
  int64_t count_ = 0;
  double total_seconds_ = 0;
  double stalled_seconds_ = 0;
  std::array<double, 2> recent_costs_seconds_{};

  SnapshotCopier copier_{run_.start, run_.notify, run_.groups.abort};  // the background thread's own

  std::future<void> pinning_;
  BackgroundWrite<Outcome> write_;
};

}  // namespace tlcoord
