#pragma once

#include <vector>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/model/parameters.h"
#include "worker/engine/model/workspace.h"

namespace tlcoord {

// One pipeline stage of the transformer, on one rank of a tensor group. Gradients are those of the loss
// summed over tokens; the optimizer divides.
class Decoder {
 public:
  Decoder(const v1::Plan& plan, int stage, Device& device, Communicator& tp, const Parameters& parameters,
          const ActivationLayout& regions);

  int units() const { return static_cast<int>(layers_.size()) + 2; }

  // The first stage embeds the frame's tokens and has no `input`. The last has no `output`.
  void forward(const Frame& frame, Tensor input, Tensor output);

  // Adds the loss of a finished forward pass to the totals, on the last stage.
  void score(const Frame& frame) { head(frame, false); }

  // Runs `units` from the top down. The last stage starts by scoring, so it keeps no logits between passes.
  void backward(const Frame& frame, Range units, Tensor d_output, Tensor d_input);

 private:
  struct Affine {
    Weight weight;
    Weight bias;
  };
  struct Layer {
    Affine attention_norm, qkv, attention_out;
    Affine mlp_norm, up, down;
    AttentionShape attention;
  };

  void embed(const Frame& frame);
  void layer_forward(const Frame& frame, size_t index);
  void layer_backward(const Frame& frame, size_t index);
  void head(const Frame& frame, bool want_gradient);

  void norm(const Affine& norm, Tensor x, Tensor y, Tensor stats);
  void row_parallel(const Affine& linear, Tensor x, Tensor residual, Tensor y);
  void linear_backward(const Affine& linear, Tensor x, Tensor dy, Tensor dx);
  void sum_over_shards(Tensor partial) { tp_.all_reduce(partial, Reduction::kSum, device_.compute_stream()); }

  Device& device_;
  Communicator& tp_;
  const SlotRegions& kept_;
  const ScratchRegions& scratch_;
  int64_t sequence_length_;
  float norm_epsilon_;

  Range vocabulary_;  // this rank's part
  Weight tokens_;
  Weight positions_;
  std::vector<Layer> layers_;
  Affine final_norm_;
  Weight head_;
};

}  // namespace tlcoord
