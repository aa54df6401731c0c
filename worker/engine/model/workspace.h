#pragma once

#include "common/plan/activations.h"
#include "common/plan/settings.h"
#include "worker/engine/model/spill.h"

namespace tlcoord {

// The activation arena, allocated once.
class Workspace {
 public:
  Workspace(Device& device, const v1::Plan& plan, int stage, const Program& program)
      : layout_(lay_out_activations(plan, stage, program)), memory_(device.allocate(layout_.bytes)) {
    device.lend_scratch(scratch(layout_.scratch.kernels));
    if (layout_.spilled_bytes > 0)
      spill_ = std::make_unique<Spill>(device, layout_.spilled_bytes, !is_on_gpus(plan));
  }

  const ActivationLayout& layout() const { return layout_; }

  // A region of ScratchRegions.
  Tensor scratch(const Region& region) const {
    if (region.rows == 0) return {};
    return {memory_.get() + region.offset_bytes, region.dtype, region.rows, region.cols};
  }

  // A region of SlotRegions, in slot `index`.
  Tensor in_slot(int index, Region region) const {
    TL_ASSERT(index < layout_.slots);
    if (region.is_in_slot) region.offset_bytes += index * layout_.slot_bytes;
    return scratch(region);
  }

  Tensor totals(Total first, int count = 1) const {
    return scratch(layout_.scratch.totals).flat({first, first + count});
  }

  // Where the slots' `residual` rests, or null if it stays on the device.
  Spill* spill() const { return spill_.get(); }
  int64_t spilled_at(int slot, size_t residual) const {
    const auto& all = layout_.slot.residual;
    return static_cast<int64_t>(slot * all.size() + residual) * scratch(all[0]).bytes();
  }

 private:
  ActivationLayout layout_;
  DeviceMemory memory_;
  std::unique_ptr<Spill> spill_;
};

// The workspace as one micro-batch sees it: its own slot, and only as many rows as it has tokens.
struct Frame {
  const Workspace& workspace;
  int slot = 0;
  int64_t tokens = 0;
  int64_t sequence_length = 0;  // 0 when generating, where each token has its own place in the cache
  bool has_backward = false;

  Tensor kept(const Region& region) const { return workspace.in_slot(slot, region).first_rows(tokens); }
  Tensor scratch(const Region& region) const { return workspace.scratch(region).first_rows(tokens); }
};

}  // namespace tlcoord
