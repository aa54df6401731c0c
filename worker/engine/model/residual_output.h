#pragma once

#include "worker/engine/model/linear.h"
#include "worker/engine/model/norm.h"

namespace tlcoord {

// How attention and the MLP end: y = x + projection(activations), or with a post-norm y = x +
// norm(projection(activations)). The methods are those of Block.
class ResidualOutput {
 public:
  ResidualOutput(const ResidualOutputSpec& spec, const ResidualOutputSpec::Buffers& buffers,
                 const ParameterLayout& layout, int tp);

  void forward(const Frame& frame, Tensor activations, Tensor x, std::optional<Tensor> y) const;
  // Sets d_activations from dy. It leaves dy as it is, since that is also the gradient through the residual
  // connection.
  void backward(const Frame& frame, Tensor activations, Tensor y, Tensor dy, Tensor d_activations) const;
  void deferred_backward(const Frame& frame, Tensor activations, Tensor y) const;

 private:
  ResidualOutputSpec::Buffers buffers_;
  Linear projection_;
  std::optional<Norm> post_norm_;
};

}  // namespace tlcoord
