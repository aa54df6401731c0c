#pragma once

#include "common/plan/ownership.h"
#include "worker/engine/device/offload_buffer.h"

namespace tlcoord {

// AdamW's moments, and under mixed precision the fp32 master weights, for the runs of the arena that one
// rank updates. They lie on the device, or are offloaded. Spans are the arena's.
class OptimizerState {
 public:
  using Tensors = std::array<Tensor, kRoles.size()>;  // by Role; empty for one that is not kept here

  OptimizerState(Device& device, const v1::Plan& plan, const ParameterLayout& layout, Coordinate at);

  const StoredRuns& stored() const { return stored_; }
  bool keeps(Role role) const { return role >= layout_.first_role; }

  // Keeps its own parts of `values`, which cover `span`. Threads may write different spans at once.
  void write(Role role, Range span, const float* values, Uploader& uploader);
  // For any thread, between updates. The span lies within one run. Offloaded state is copied to `out` at
  // once; for state on the device, it adds the copy to `downloads`.
  void read(Role role, Range span, float* out, std::vector<Download>& downloads) const;
  // Goes through all runs, with each part's state on the device for as long as the call lasts.
  void visit(const std::function<void(Range span, const Tensors& state)>& change);

 private:
  // An index counts the stored elements of one role.
  Range indices_of_turn(int64_t turn) const { return chunk(layout_.elements, layout_.in_a_turn, turn); }
  void start_copies_around(int64_t turn, int64_t turns);
  int64_t offloaded_at(Role role, int64_t index) const;
  // The indices lie within one turn.
  Tensor on_device(Role role, Range indices) const;

  Device& device_;
  OptimizerLayout layout_;
  StoredRuns stored_;
  DeviceMemory memory_;
  std::optional<OffloadBuffer> offloaded_;
};

}  // namespace tlcoord
