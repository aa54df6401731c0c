#pragma once

#include "common/weights/checkpoint.h"
#include "common/weights/hugging_face.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/model/parameters.h"
#include "worker/engine/optim/optimizer_state.h"

namespace tlcoord {

// A run of one role's values, as fp32, and where on the host it goes.
struct StateCopy {
  Role role;
  Range span;
  float* to = nullptr;
};

// All that a rank keeps of the model from step to step: its parameters and, when it trains, the optimizer's
// state and the residuals of gradient compression. Spans are runs of the parameters' arenas.
class ModelState {
 public:
  ModelState(Device& device, const v1::Plan& plan, int rank);
  // For a later attempt, in which the rank has the same `model_shard_fingerprint`. Keeps the values, and
  // clears the gradients of the step that was cut short.
  void reassign(const v1::Plan& plan, int rank);

  const Parameters& parameters() const { return parameters_; }
  const ParameterLayout& layout() const { return parameters_.layout(); }
  const Ownership& ownership() const { return ownership_; }
  Tensor weights(Range span) const { return parameters_.weights(span); }
  Tensor gradients(Range span) const { return parameters_.gradients(span); }
  Tensor gradient(const ParameterShard& shard) const;
  Tensor residuals(Range span) const { return residuals_.flat(span); }  // as SyncMemory lays them out
  // The parts of `span` that this rank updates: all of it, except under ZeRO.
  std::vector<Range> own_parts(Range span) const { return optimizer_->stored().parts_of(span); }

  // One AdamW step. Only matrices get weight decay. All gradients are zero afterwards.
  void update(AdamWStep step);

  // Copies the whole state, frozen weights too, between ranks that have the same model shard.
  void send_to(const std::vector<int>& receivers, Communicator& world);
  void receive_from(int source, Communicator& world);

  // Frozen weights never change, so a second call does nothing.
  void load_frozen(const TensorSource& source);
  // All other calls concern only the trained parameters.
  void load(Role role, const TensorSource& source);
  void load(const ShardSet& shards, bool with_residuals, int threads);
  void clear();
  // For any thread, with one wait for the device. The state must not change until it returns.
  void read(const std::vector<StateCopy>& copies) const;

 private:
  class Loader;

  std::vector<Range> held_parts(Role role, Range span) const;
  void transfer(bool is_send, const std::vector<int>& peers, Communicator& world);

  Device& device_;
  int64_t allocated_before_;  // on the device, as the constructor began
  int64_t device_bytes_ = 0;

  Parameters parameters_;
  Ownership ownership_;
  DeviceMemory residual_memory_;
  Tensor residuals_;
  std::optional<OptimizerState> optimizer_;
  bool has_whole_gradients_;
  bool has_frozen_weights_ = false;
};

}  // namespace tlcoord
