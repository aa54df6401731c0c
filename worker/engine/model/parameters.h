#pragma once

#include <string_view>

#include "common/weights/checkpoint.h"
#include "common/weights/hugging_face.h"
#include "worker/engine/model/optimizer_state.h"

namespace tlcoord {

// A run of one role's values, as fp32, and where on the host it goes.
struct StateCopy {
  Role role;
  Range span;
  float* to = nullptr;
};

// One rank's training state. The weights, in the working precision, and the fp32 gradients are arenas with
// one layout. A task that does not train has only the first.
class Parameters {
 public:
  Parameters(Device& device, const v1::Plan& plan, int rank);

  const ParameterLayout& layout() const { return layout_; }
  const Ownership& ownership() const { return ownership_; }
  Tensor weights(Range span) const { return weights_.flat(span); }
  Tensor gradients(Range span) const { return gradients_.flat(span); }
  Tensor gradient(const Piece& piece) const;
  Tensor residuals(Range span) const { return residuals_.flat(span); }  // as SyncMemory lays them out
  // The piece `name`, with its padding and any pieces that join it. Empty if the model lacks it.
  Weight weight(std::string_view name) const;
  // What of `span` this replica updates.
  std::vector<Range> own_parts(Range span) const { return optimizer_->own_parts(span); }

  // Only matrices decay. All gradients are zero afterwards.
  void update(AdamWStep step);

  void load(Role role, const TensorSource& source);
  void load(const ShardSet& shards, bool with_residuals, int threads);
  void clear();
  // For any thread, with one wait for the device. The state must not change until it returns.
  void read(const std::vector<StateCopy>& copies) const;

 private:
  class Loader;

  Device& device_;
  ParameterLayout layout_;
  Ownership ownership_;
  std::vector<DeviceMemory> memory_;
  Tensor weights_;
  Tensor gradients_;
  Tensor residuals_;
  std::optional<OptimizerState> optimizer_;
};

// The files' weights, or without `pretrained`, random ones.
TensorSource initial_weights(const PretrainedWeights* pretrained, int64_t seed);

// Each value depends on the seed, the tensor's name and its global index alone, so every
// layout starts from the same model.
TensorSource random_weights(int64_t seed);

}  // namespace tlcoord
