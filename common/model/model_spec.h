#pragma once

#include <variant>

#include "common/model/blocks/attention.h"
#include "common/model/blocks/embedding.h"
#include "common/model/blocks/lm_head.h"
#include "common/model/blocks/mlp.h"
#include "common/model/blocks/moe.h"
#include "common/model/rope.h"
#include "proto/forward.h"

namespace tlcoord {

// Each kind of block has the same four methods:
//
//   add_parameters  its logical tensors, and how they are sharded
//   buffers         its activations, taken from the arena
//   cost            its work for one token
//   tp_problem      why it cannot be cut for that many TP ranks, if so
using BlockSpec = std::variant<EmbeddingSpec, AttentionSpec, MlpSpec, MoeSpec, LmHeadSpec>;
using BlockBuffers = std::variant<EmbeddingSpec::Buffers, AttentionSpec::Buffers, MlpSpec::Buffers,
                                  MoeSpec::Buffers, LmHeadSpec::Buffers>;

// A model as a list of blocks: the embedding, each layer's blocks, and the head. This is the one description
// that both the planner and the engine read. Ranges of blocks are indices into the list.
class ModelSpec {
 public:
  explicit ModelSpec(const v1::Architecture& architecture);

  const std::vector<BlockSpec>& blocks() const { return blocks_; }
  const std::vector<RopeSpec>& ropes() const { return ropes_; }
  int64_t hidden_size() const { return hidden_size_; }
  int64_t layers() const { return std::ssize(layer_starts_) - 1; }
  int sparse_layers() const { return sparse_layers_; }  // that have a mixture of experts
  // The widest A·x of any linear layer's LoRA adapters. 0 if all weights are trained.
  int64_t low_rank_size() const { return low_rank_size_; }
  bool has_adapters() const { return low_rank_size_ > 0; }

  Range all_blocks() const { return {0, std::ssize(blocks_)}; }
  Range blocks_of_layers(Range layers) const {
    return {layer_starts_[layers.begin], layer_starts_[layers.end]};
  }
  // The blocks of the layer that `block` is in. The embedding and the head each stand alone.
  Range layer_around(int64_t block) const;

  // The number of that layer. The head follows the last.
  int64_t layer_index(int64_t block) const;

  // In the order of the forward pass, with any tied copy.
  ParameterSpecs parameters_of(int64_t block) const;
  // Every logical tensor once.
  ParameterSpecs parameters() const;
  int64_t parameter_count() const;
  int64_t trained_parameter_count() const;
  // That one token uses: without the experts that it is not routed to.
  int64_t active_parameter_count() const;

  BlockBuffers buffers_of(int64_t block, ActivationArena& arena) const;
  BlockCost cost_of(Range blocks, int64_t sequence_length) const;
  std::optional<std::string> tp_problem(int tp) const;

 private:
  void add_adapters(const v1::Architecture& architecture, const std::string& prefix, LinearSpec& layer);

  int64_t hidden_size_;
  int64_t low_rank_size_ = 0;
  int sparse_layers_ = 0;
  std::vector<BlockSpec> blocks_;
  std::vector<int64_t> layer_starts_;  // each layer's first block, and then the head
  std::vector<RopeSpec> ropes_;
};

}  // namespace tlcoord
