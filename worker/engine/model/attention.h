#pragma once

#include "worker/engine/model/qk_norm.h"
#include "worker/engine/model/residual_output.h"

namespace tlcoord {

class Attention final : public Block {
 public:
  Attention(const AttentionSpec& spec, const AttentionSpec::Buffers& buffers, const ParameterLayout& layout,
            int tp);

  void forward(const Frame& frame, Tensor x, std::optional<Tensor> y) override;
  void recompute_cheap(const Frame& frame, Tensor x) override;
  void backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) override;
  void deferred_backward(const Frame& frame, Tensor x, Tensor y) override;

 private:
  void attend(const Frame& frame) const;
  void attend_backward(const Frame& frame) const;
  AttentionShape attending_shape(const Frame& frame) const;
  Tensor stash_for_d_qkv(const Frame& frame) const;
  Tensor cos_sin_cache(const Frame& frame) const;

  AttentionSpec::Buffers buffers_;
  HeadCounts heads_;      // of this TP rank
  AttentionShape shape_;  // with those heads
  std::optional<int> rope_;
  Norm norm_;
  Linear qkv_;
  std::optional<QkNorm> qk_norm_;
  ResidualOutput output_;
};

}  // namespace tlcoord
