#pragma once

#include "worker/engine/model/residual_output.h"

namespace tlcoord {

class Mlp final : public Block {
 public:
  Mlp(const MlpSpec& spec, const MlpSpec::Buffers& buffers, const ParameterLayout& layout, int tp);

  void forward(const Frame& frame, Tensor x, std::optional<Tensor> y) override;
  void recompute_cheap(const Frame& frame, Tensor x) override;
  void backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) override;
  void deferred_backward(const Frame& frame, Tensor x, Tensor y) override;

 private:
  void activate(const Frame& frame) const;

  MlpSpec::Buffers buffers_;
  std::optional<Nonlinearity> gate_;
  Norm norm_;
  Linear up_;
  ResidualOutput output_;
};

}  // namespace tlcoord
