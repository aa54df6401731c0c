#pragma once

#include "common/plan/activations.h"
#include "worker/engine/device/offload_buffer.h"

namespace tlcoord {

// The memory of an ActivationLayout, allocated once.
class Workspace {
 public:
  Workspace(Device& device, const v1::Plan& plan, const ModelSpec& model, ActivationLayout layout);

  const ActivationLayout& layout() const { return layout_; }

  // Empty for a buffer without rows. The slot matters only to a buffer that lies in one.
  Tensor at(const Buffer& buffer, int slot = 0) const;
  Tensor totals(Total first, int count = 1) const { return at(layout_.totals).flat({first, first + count}); }

  // Activation offload, with OffloadBuffer's timing. `index` counts a chunk's layers, and then its head.
  void offload_input(Tensor input, int slot, int64_t index) const;
  void fetch_input(int slot, int64_t index, Tensor input) const;
  void await_offload() const;

 private:
  int64_t offloaded_at(int slot, int64_t index) const;

  ActivationLayout layout_;
  DeviceMemory memory_;
  std::unique_ptr<OffloadBuffer> offloaded_;
};

}  // namespace tlcoord
