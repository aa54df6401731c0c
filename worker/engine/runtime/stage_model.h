#pragma once

#include <vector>

#include "worker/engine/model/decoder.h"
#include "worker/engine/runtime/groups.h"

namespace tlcoord {

// The part of the model that one rank runs: its activation memory, and a decoder for each of its model
// chunks.
class StageModel {
 public:
  StageModel(const v1::Plan& plan, InFlight in_flight, Device& device, Groups& groups,
             const Parameters& parameters);

  const ModelSpec& spec() const { return model_; }
  const Workspace& workspace() const { return workspace_; }
  const ActivationLayout& layout() const { return workspace_.layout(); }
  std::vector<Decoder>& decoders() { return decoders_; }

  // For a micro-batch of `tokens` in `slot`. Its batch points at the slot's buffers, which the caller fills.
  Frame frame(Mode mode, int slot, int64_t tokens) const;
  // The hidden states of a micro-batch, on their way from or to another stage.
  Tensor boundary(int index, int64_t tokens) const {
    const Tensor whole = workspace_.at(layout().boundaries.at(index));
    return whole.first_rows(whole.rows * tokens / layout().tokens.rows);
  }

 private:
  ModelSpec model_;
  Device& device_;
  Groups& groups_;
  const Parameters& parameters_;
  bool defers_weight_gradients_;
  bool overlaps_;
  Workspace workspace_;
  std::vector<Decoder> decoders_;
};

}  // namespace tlcoord
