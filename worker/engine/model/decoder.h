#pragma once

#include <vector>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/model/parameters.h"
#include "worker/engine/model/workspace.h"

namespace tlcoord {

// One chunk of the transformer, on one rank of a tensor group. Gradients are those of the loss
// summed over tokens; the optimizer divides.
class Decoder {
 public:
  Decoder(const v1::Plan& plan, const Chunk& part, Device& device, Communicator& tp,
          const Parameters& parameters, const Workspace& workspace);

  int units() const { return static_cast<int>(layers_.size()) + 2; }

  // The first chunk embeds the frame's tokens and has no `input`. The last has no `output`.
  void forward(const Frame& frame, Tensor input, Tensor output);

  // Adds the loss of a finished forward pass to the totals, on the last chunk.
  void score(const Frame& frame) { head(frame, false); }

  // On the last chunk when generating: a token for each of the `last_rows` that `tokens` has room for.
  void pick(const Frame& frame, Sampling sampling, Tensor tokens);

  // Runs `units` from the top down. The last chunk starts by scoring, so it keeps no logits between passes.
  void backward(const Frame& frame, Range units, Tensor d_output, Tensor d_input);
  // Under the zero-bubble schedule, what `backward` has put off.
  void add_weight_gradients(const Frame& frame, Range units);

 private:
  struct Affine {
    Weight weight;
    Weight bias;
  };
  struct Layer {
    Affine attention_norm, qkv, attention_out;
    Affine mlp_norm, up, down;
    std::array<Weight, 2> head_norms;  // of the queries and the keys
    AttentionShape attention;

    AttentionShape attention_in(const Frame& frame) const {
      AttentionShape shape = attention;
      shape.sequence_length = frame.sequence_length;
      return shape;
    }
  };

  // A product, as its weight gradient needs it.
  struct Product {
    Affine linear;
    Tensor x;
    Tensor
        put_off_dy;  // where dy waits, in place of what has no more use; empty: the gradient is not put off
  };

  void embed(const Frame& frame);
  void spill_input(const Frame& frame, size_t index);
  void fetch_input(const Frame& frame, size_t index);
  void fill_layer(const Frame& frame, size_t index);
  void norm_for_attention(const Frame& frame, size_t index);
  void norm_for_mlp(const Frame& frame, size_t index);
  void activate(const Frame& frame, size_t index);
  void recompute(const Frame& frame, size_t index);
  std::array<Product, 4> products_of(const Frame& frame, size_t index) const;
  void layer_backward(const Frame& frame, size_t index);
  void attend(const Frame& frame, size_t index);
  void attend_backward(const Frame& frame, size_t index);
  void norm_heads(const Frame& frame, size_t index, bool backward);
  void head(const Frame& frame, bool want_gradient);

  void norm(const Affine& norm, Tensor x, Tensor y, Tensor stats);
  void row_parallel(const Affine& linear, Tensor x, Tensor residual, Tensor y);
  void linear_backward(const Product& product, Tensor dy, Tensor dx);
  void sum_over_shards(Tensor partial) { tp_.all_reduce(partial, Reduction::kSum, device_.compute_stream()); }

  Device& device_;
  Communicator& tp_;
  const SlotRegions& kept_;
  const ScratchRegions& scratch_;
  const GenerationRegions& generation_;
  int64_t cached_sequences_;
  v1::MemoryStrategy strategy_;
  bool puts_off_;
  bool has_gate_;
  float norm_epsilon_;

  Range vocabulary_;  // this rank's part
  Weight tokens_;
  Weight positions_;  // learnt ones, or else
  Tensor angles_;     // rotary ones
  std::vector<Layer> layers_;
  Affine final_norm_;
  Weight head_;
};

}  // namespace tlcoord
