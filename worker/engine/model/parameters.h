#pragma once

#include <string_view>

#include "common/weights/checkpoint.h"
#include "common/weights/hugging_face.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

// One rank's weights, gradients and optimizer moments: four arenas with the same layout.
class Parameters {
 public:
  Parameters(Device& device, ParameterLayout layout);

  const ParameterLayout& layout() const { return layout_; }
  Tensor state(const Piece& piece, Role role) const;
  Tensor gradient(const Piece& piece) const;
  Tensor gradients(Range span) const { return gradients_.flat(span); }

  // The piece `name`, with any that join it.
  Weight weight(std::string_view name) const;

  void load(Role role, const TensorSource& source);

  int64_t bytes() const { return 4 * gradients_.bytes(); }

 private:
  Device& device_;
  ParameterLayout layout_;
  DeviceMemory memory_;
  Tensor gradients_;
  std::array<Tensor, kRoles.size()> states_;
};

// Initial weights. Each value depends on the seed, the tensor's name and its global index alone, so every
// layout starts from the same model.
TensorSource random_weights(int64_t seed);

}  // namespace tlcoord
