#pragma once

#include <memory>
#include <vector>

#include "worker/engine/model/block.h"

namespace tlcoord {

// One model chunk on one TP rank: a loop over its blocks, and activation checkpointing around them.
//
// A pass may be run in parts, each over a range of the chunk's blocks: forward from the first block on, and
// backward from the last. The tensors at the chunk's two ends cross to other pipeline stages, and so are
// empty at the embedding and at the head.
class Decoder {
 public:
  Decoder(const ModelSpec& model, const ChunkBuffers& buffers, const ParameterLayout& layout, int tp);

  // As indices into the model's blocks.
  Range blocks() const { return buffers_.blocks; }

  void forward(const Frame& frame, Range part, Tensor input, Tensor output);
  // Unless `is_recomputed`, it first restores what full activation checkpointing did not save.
  void backward(const Frame& frame, Range part, Tensor d_output, Tensor d_input, bool is_recomputed);
  // That restoring for one block, after the earlier blocks of its layer.
  void recompute(const Frame& frame, int64_t block);
  // The weight gradients that `backward` deferred.
  void deferred_backward(const Frame& frame, Range part);

 private:
  struct Entry {
    std::unique_ptr<Block> block;
    Range layer;                // the blocks that full checkpointing recomputes together
    int64_t offload_index = 0;  // of that layer's input
  };

  const Entry& entry(int64_t block) const { return entries_.at(block - buffers_.blocks.begin); }
  Tensor hidden_before(const Frame& frame, int64_t block) const;
  bool offloads_input_of(const Frame& frame, int64_t block) const;
  void fetch_input_of(const Frame& frame, int64_t block) const;

  const ChunkBuffers& buffers_;
  std::vector<Entry> entries_;
};

}  // namespace tlcoord
