#pragma once

#include <optional>
#include <string_view>

#include "common/plan/parameter_layout.h"
#include "common/plan/shard_moves.h"
#include "common/plan/zero.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

// Where a weight lies in a rank's arenas. Blocks keep these, and bind them to memory at each call.
struct WeightRef {
  Range span;  // with padding, and with the parameters that are fused to it
  int64_t cols = 0;
  Range rows;                        // of the logical tensor
  std::optional<DType> frozen_as{};  // if set, `span` counts bytes of the frozen weights' arena
};

// The rank must hold this parameter.
WeightRef find_weight(const ParameterLayout& layout, std::string_view name);

// One rank's weights and their fp32 gradients: two arenas with one layout. Frozen weights lie in a third.
//
// Under ZeRO-2 a rank stores only its shard of the gradients, and under ZeRO-3 of the weights too. A block
// then uses whole ones at a BlockPlace in two buffers, to and from which a ShardMover moves them.
class Parameters {
 public:
  Parameters(Device& device, const v1::Plan& plan, Coordinate at);

  // For a later attempt, in which the rank has the same model shard. Clears the gradients.
  void reassign(Device& device, const v1::Plan& plan, Coordinate at);

  const ParameterLayout& layout() const { return layout_; }
  const ShardBuffers& shard_buffers() const { return shard_buffers_; }
  // What the place lacks of a sharded weight is empty.
  Weight bind(const WeightRef& weight, const BlockPlace& place) const;

  // The runs of the arenas that this rank stores. The spans below must each lie within one.
  const StoredRuns& stored_weights() const { return stored_weights_; }
  const StoredRuns& stored_frozen_bytes() const { return stored_frozen_; }
  Tensor weights(Range span) const { return weights_.flat(stored_weights_.place_of(span)); }
  Tensor gradients(Range span) const { return gradients_.flat(stored_gradients_.place_of(span)); }
  Tensor frozen_bytes(Range span) const { return frozen_.flat(stored_frozen_.place_of(span)); }
  Tensor all_stored_gradients() const { return gradients_; }
  Tensor all_stored_weights() const { return weights_; }
  Tensor all_stored_frozen_bytes() const { return frozen_; }

  // A span of one block's, where the buffers have the block `at`.
  Tensor gathered_weights(int64_t block, int64_t at, Range span) const;
  Tensor gathered_frozen_bytes(int64_t block, int64_t at, Range span) const;
  Tensor whole_gradients(int64_t block, int64_t at, Range span) const;

 private:
  Tensor allocate(Device& device, DType dtype, int64_t elements);
  Tensor value_of(const WeightRef& weight, const BlockPlace& place) const;
  Tensor gradient_of(const WeightRef& weight, const BlockPlace& place) const;

  ParameterLayout layout_;
  ShardBuffers shard_buffers_;
  DType working_;
  bool shards_weights_;
  bool shards_gradients_;
  StoredRuns stored_weights_;
  StoredRuns stored_gradients_;
  StoredRuns stored_frozen_;
  std::vector<DeviceMemory> memory_;
  Tensor weights_;
  Tensor gradients_;
  Tensor frozen_;         // bytes
  Tensor weight_buffer_;  // bytes: a block's frozen weights, and then its trained ones
  Tensor gradient_buffer_;
};

}  // namespace tlcoord
