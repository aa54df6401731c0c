#include "worker/engine/model/decoder.h"

#include "worker/engine/model/attention.h"
#include "worker/engine/model/embedding.h"
#include "worker/engine/model/lm_head.h"
#include "worker/engine/model/mlp.h"
#include "worker/engine/model/moe.h"

namespace tlcoord {
namespace {

// Visits a BlockSpec.
struct BlockMaker {
  const BlockBuffers& buffers;
  const ParameterLayout& layout;
  int tp;

  std::unique_ptr<Block> operator()(const EmbeddingSpec& spec) const {
    return std::make_unique<Embedding>(spec, layout);
  }
  std::unique_ptr<Block> operator()(const AttentionSpec& spec) const {
    return std::make_unique<Attention>(spec, std::get<AttentionSpec::Buffers>(buffers), layout, tp);
  }
  std::unique_ptr<Block> operator()(const MlpSpec& spec) const {
    return std::make_unique<Mlp>(spec, std::get<MlpSpec::Buffers>(buffers), layout, tp);
  }
  std::unique_ptr<Block> operator()(const MoeSpec& spec) const {
    return std::make_unique<Moe>(spec, std::get<MoeSpec::Buffers>(buffers), layout);
  }
  std::unique_ptr<Block> operator()(const LmHeadSpec& spec) const {
    return std::make_unique<LmHead>(spec, std::get<LmHeadSpec::Buffers>(buffers), layout);
  }
};

}  // namespace

Decoder::Decoder(const ModelSpec& model, const ChunkBuffers& buffers, const ParameterLayout& layout, int tp)
    : buffers_(buffers) {
  int64_t layer_inputs = 0;
  for (int64_t block = blocks().begin; block < blocks().end; ++block) {
    const BlockMaker maker{buffers.of_blocks[block - blocks().begin], layout, tp};
    const Range layer = model.layer_around(block);
    if (block == layer.begin && block > 0) ++layer_inputs;
    entries_.push_back({std::visit(maker, model.blocks()[block]), layer, layer_inputs - 1});
  }
}

void Decoder::forward(const Frame& frame, Range part, Tensor input, Tensor output) {
  if (input && part.begin == buffers_.blocks.begin)
    frame.device.copy(input, hidden_before(frame, part.begin));
  for (int64_t block = part.begin; block < part.end; ++block) {
    throw_if_aborted(frame.abort);
    const Tensor x = hidden_before(frame, block);
    if (offloads_input_of(frame, block)) {
      frame.workspace.await_offload();  // of the layer before, whose input this layer's output replaces
      frame.workspace.offload_input(x, frame.slot, entry(block).offload_index);
    }
    entry(block).block->forward(frame, x, hidden_before(frame, block + 1));
  }
  if (part.end != buffers_.blocks.end) return;
  if (output) frame.device.copy(hidden_before(frame, part.end), output);
  frame.workspace.await_offload();
}

void Decoder::backward(const Frame& frame, Range part, Tensor d_output, Tensor d_input, bool is_recomputed) {
  const Tensor d_hidden = frame[frame.workspace.layout().d_hidden];
  if (d_output && part.end == buffers_.blocks.end) frame.device.copy(d_output, d_hidden);
  for (int64_t block = part.end - 1; block >= part.begin; --block) {
    throw_if_aborted(frame.abort);
    if (frame.checkpointing() == Checkpointing::kSelective)
      entry(block).block->recompute_cheap(frame, hidden_before(frame, block));
    // Full checkpointing recomputes a whole layer, when the backward pass reaches its last block.
    const Range layer = entry(block).layer;
    if (frame.checkpointing() >= Checkpointing::kFull && !is_recomputed && block == layer.end - 1) {
      for (int64_t each = layer.begin; each < layer.end; ++each) recompute(frame, each);
    }
    entry(block).block->backward(frame, hidden_before(frame, block), hidden_before(frame, block + 1),
                                 d_hidden);
  }
  if (d_input && part.begin == buffers_.blocks.begin) frame.device.copy(d_hidden, d_input);
}

void Decoder::deferred_backward(const Frame& frame, Range part) {
  if (!frame.defers_weight_gradients) return;
  TL_ASSERT(frame.checkpointing() <= Checkpointing::kSelective);  // the others do not keep what it reads
  for (int64_t block = part.end - 1; block >= part.begin; --block)
    entry(block).block->deferred_backward(frame, hidden_before(frame, block),
                                          hidden_before(frame, block + 1));
}

void Decoder::recompute(const Frame& frame, int64_t block) {
  if (offloads_input_of(frame, block)) fetch_input_of(frame, block);
  const bool ends_layer = block == entry(block).layer.end - 1;
  entry(block).block->forward(frame, hidden_before(frame, block),
                              ends_layer ? std::nullopt : std::optional(hidden_before(frame, block + 1)));
}

// Each layer's input is fetched during the backward pass of the layer after it, except that of the chunk's
// last.
void Decoder::fetch_input_of(const Frame& frame, int64_t block) const {
  const auto start_fetch = [&](int64_t first) {
    frame.workspace.fetch_input(frame.slot, entry(first).offload_index, hidden_before(frame, first));
  };
  if (entry(block).layer.end == blocks().end) start_fetch(block);
  frame.workspace.await_offload();
  if (entry(block).offload_index > 0) start_fetch(entry(block - 1).layer.begin);
}

Tensor Decoder::hidden_before(const Frame& frame, int64_t block) const {
  const Buffer& buffer = buffers_.hidden.at(block - buffers_.blocks.begin);
  return buffer.rows > 0 ? frame[buffer] : Tensor();
}

bool Decoder::offloads_input_of(const Frame& frame, int64_t block) const {
  if (frame.checkpointing() != Checkpointing::kOffload || frame.batch.mode != Mode::kTraining) return false;
  const bool is_embedding = block == 0;
  return !is_embedding && block == entry(block).layer.begin;
}

}  // namespace tlcoord
