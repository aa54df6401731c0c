#pragma once

#include <memory>
#include <optional>

#include "proto/rank.proto.h"
#include "worker/engine/checkpoint/run.h"

namespace tlcoord {

// Where a run stood after one step, beside its tensors.
struct StateLabel {
  int64_t step = 0;  // 0: the tensors are of no whole step
  LossTrend loss_trend;
  Milestone milestone;
  ByAxis<int> mesh;
  int micro_batch_size = 0;
};

// A rank's training state, which outlives an attempt if the rank survives it. The next attempt goes on from
// the survivors' state if they have every model shard of one step, and so repeats no step and reads no
// snapshot.
class LiveState {
 public:
  // The state for an attempt: the one that the rank has, if that is whole and of the right model shard, or
  // else a new one.
  ModelState& open(Device& device, const v1::Plan& plan, int rank);

  // The tensors are those after `step`, and the next attempt may go on from them.
  void label(const Run& run, int64_t step);
  // Call it before the tensors begin to change.
  void remove_label() { label_ = {}; }
  int64_t step() const { return label_.step; }

  struct Resumption {
    Manifest manifest;
    int survivors = 0;       // that had the state
    int first_survivor = 0;  // its rank
  };
  // Collective. Agrees on the newest step of which every model shard is on some rank, and copies it to the
  // ranks that lack it. Those stay without a label. Nothing if there is no such step.
  std::optional<Resumption> resume(const Run& run);

  v1::Survivor describe() const;

 private:
  std::unique_ptr<ModelState> model_;
  uint64_t model_shard_ = 0;
  int model_shards_ = 0;
  StateLabel label_;
};

}  // namespace tlcoord
