#pragma once

#include <map>
#include <vector>

#include "common/model/blocks/moe.h"
#include "worker/engine/model/block.h"
#include "worker/engine/model/expert_exchange.h"
#include "worker/engine/model/norm.h"

namespace tlcoord {

// A mixture of experts; MoeSpec has its terms. It defers no weight gradient, since that would take the
// all-to-alls again.
class Moe final : public Block {
 public:
  Moe(const MoeSpec& spec, const MoeSpec::Buffers& buffers, const ParameterLayout& layout);

  void forward(const Frame& frame, Tensor x, std::optional<Tensor> y) override;
  void recompute_cheap(const Frame& frame, Tensor x) override;
  void backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) override;

 private:
  Routes routes_in(const Frame& frame) const;
  std::vector<ExpertTurn> agree_on_turns(const Frame& frame) const;
  AuxLoss count_for_aux_loss(const Frame& frame) const;
  // The tensors of one turn. The forward pass has only the first two.
  struct TurnTensors {
    Tensor x;
    Tensor result;  // y, or in the backward pass dx. It may be the memory of x
    Tensor dy;
    Tensor weight_gradients;
  };
  void experts_forward(const Frame& frame, size_t turn, const TurnTensors& tensors,
                       const ExpertBatch& batch) const;
  void experts_backward(const Frame& frame, size_t turn, const TurnTensors& tensors,
                        const ExpertBatch& batch) const;
  RoutedTensor routed(const Frame& frame, const Buffer& own, Buffer MoeSpec::TurnBuffers::*hosted) const;
  bool saves_up(size_t turn) const;
  Tensor up_of(const Frame& frame, size_t turn, const ExpertBatch& batch) const;
  int64_t capacity() const { return buffers_.activated.rows; }

  MoeSpec spec_;
  MoeSpec::Buffers buffers_;
  Norm norm_;
  WeightRef router_;
  // Each is a stack of this rank's experts.
  WeightRef up_;  // and the gate, fused
  WeightRef down_;
  // By slot. The backward pass takes the turns of its forward pass, so it never waits for the device.
  std::map<int, std::vector<ExpertTurn>> turns_;
};

}  // namespace tlcoord
