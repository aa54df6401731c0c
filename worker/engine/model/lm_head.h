#pragma once

#include "worker/engine/model/loss.h"
#include "worker/engine/model/norm.h"

namespace tlcoord {

// The final norm, the projection to logits, and then the loss or the next tokens. In training all of that
// runs within the backward pass, so that no logits are saved between the passes.
class LmHead final : public Block {
 public:
  LmHead(const LmHeadSpec& spec, const LmHeadSpec::Buffers& buffers, const ParameterLayout& layout);

  void forward(const Frame& frame, Tensor x, std::optional<Tensor> y) override;
  void backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) override;

 private:
  void add_loss(const Frame& frame, Tensor x) const;
  Tensor counted_rows_of(const Frame& frame, Tensor normed) const;
  void sample(const Frame& frame, const DecodingInputs& decoding, Tensor x) const;
  void compute_logits(const Frame& frame, Tensor normed, Tensor logits, Tensor soft_cap_slopes) const;

  LmHeadSpec::Buffers buffers_;
  Norm norm_;
  WeightRef table_;
  std::optional<float> soft_cap_;
  Loss loss_;
};

}  // namespace tlcoord
