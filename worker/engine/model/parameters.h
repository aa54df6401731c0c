#pragma once

#include <optional>
#include <string_view>

#include "common/plan/parameter_layout.h"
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

// One rank's weights, in the working precision, and their fp32 gradients: two arenas with one layout. Frozen
// weights lie in a third.
class Parameters {
 public:
  Parameters(Device& device, ParameterLayout layout, DType dtype, bool has_gradients);

  const ParameterLayout& layout() const { return layout_; }
  Weight bind(const WeightRef& weight) const;

  Tensor weights(Range span) const { return weights_.flat(span); }
  Tensor gradients(Range span) const { return gradients_.flat(span); }
  // Without its padding.
  Tensor frozen(const FrozenShard& shard) const {
    return {frozen_memory_.get() + shard.offset_bytes, shard.dtype, shard.box.rows.size(),
            shard.box.cols.size()};
  }

 private:
  ParameterLayout layout_;
  DeviceMemory weight_memory_;
  DeviceMemory gradient_memory_;
  DeviceMemory frozen_memory_;
  Tensor weights_;
  Tensor gradients_;
};

}  // namespace tlcoord
