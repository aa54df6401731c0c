#pragma once

#include "worker/engine/model/block.h"

namespace tlcoord {

// Each TP rank looks up the tokens that lie in its shard of the vocabulary, and a sum over TP joins the
// results.
class Embedding final : public Block {
 public:
  Embedding(const EmbeddingSpec& spec, const ParameterLayout& layout);

  void forward(const Frame& frame, Tensor x, std::optional<Tensor> y) override;
  void backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) override;

 private:
  float scale_in(DType dtype) const;

  WeightRef table_;
  std::optional<WeightRef> positions_;
  std::optional<double> scale_;
  int32_t padding_token_;
};

}  // namespace tlcoord
