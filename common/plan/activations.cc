#include "common/plan/activations.h"

#include "common/plan/attention.h"
#include "common/plan/mesh.h"
#include "common/plan/settings.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

// A large vocabulary's logits would dwarf the rest. A GPU needs more at once to keep its matmuls fast.
constexpr int64_t kLogitsAtOnceOnCpu = 64 << 20;
constexpr int64_t kLogitsAtOnceOnGpu = 1 << 30;
constexpr int64_t kPartialSumsBytes = 8 << 20;

PassShape pass_shape_of(const v1::Plan& plan) {
  PassShape shape{
      .mode = mode_of(plan),
      .checkpointing = checkpointing_of(plan),
      .dtype = working_dtype(plan),
      .tp = plan.tp(),
      .cp = context_ranks(plan),
      .ep = expert_ranks(plan),
      .is_sequence_parallel = plan.sequence_parallel(),
      .tokens = round_up(int64_t{largest_micro_batch(plan)} * plan.sequence_length(), token_granule(plan)) /
                context_ranks(plan),
      .logits_at_once = is_on_gpus(plan) ? kLogitsAtOnceOnGpu : kLogitsAtOnceOnCpu};
  if (shape.mode != Mode::kDecoding) return shape;
  shape.tokens = plan.pass_tokens();
  shape.sequences = plan.micro_batch_size();
  shape.cached_tokens =
      shape.sequences * plan.micro_batches() * round_up(plan.sequence_length(), kCacheBlock);
  return shape;
}

Buffer hidden_before(const ModelSpec& model, int64_t block, ActivationArena& arena) {
  if (block == 0 || block == model.all_blocks().end) return {};
  const Range layer = model.layer_around(block);
  if (layer.begin != block)
    return arena.saved_hidden("within a layer", Retention::kCostly, model.hidden_size());
  // Under activation offload, layers take turns with two buffers, so that one is copied while the other is
  // used.
  const bool is_odd =
      arena.shape().checkpointing == Checkpointing::kOffload && model.layer_index(block) % 2 == 1;
  return arena.saved_hidden(is_odd ? "odd layer input" : "layer input", Retention::kLayerInput,
                            model.hidden_size());
}

ChunkBuffers lay_out_blocks(const ModelSpec& model, Range blocks, ActivationArena& arena) {
  ChunkBuffers buffers{.blocks = blocks};
  buffers.of_blocks.reserve(blocks.size());
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    buffers.hidden.push_back(hidden_before(model, block, arena));
    buffers.of_blocks.push_back(model.buffers_of(block, arena));
  }
  return buffers;
}

ChunkBuffers lay_out_chunk(const ModelSpec& model, const ModelChunk& chunk, ActivationArena& arena) {
  ChunkBuffers buffers = lay_out_blocks(model, chunk.blocks(model), arena);
  buffers.hidden.push_back(hidden_before(model, buffers.blocks.end, arena));
  return buffers;
}

// Takes as many bytes as lay_out_chunk does.
ChunkBuffers sketch_chunk(const ModelSpec& model, const ModelChunk& chunk, ActivationArena& arena) {
  const bool has_unlike_layers = model.sparse_layers() > 0 && model.sparse_layers() < model.layers();
  if (has_unlike_layers) return lay_out_chunk(model, chunk, arena);
  const Range all = chunk.blocks(model);
  const Range body = model.blocks_of_layers(chunk.layers);
  const int64_t before = arena.slot_end();
  lay_out_blocks(model, model.layer_around(body.begin), arena);
  arena.skip_in_slot(checked_bytes(chunk.layers.size() - 1, arena.slot_end() - before));
  hidden_before(model, all.end, arena);
  return lay_out_blocks(model, {body.end, all.end}, arena);
}

HeadTableBuffers lay_out_head_tables(const v1::Plan& plan, ActivationArena& arena) {
  const auto place = [&](const HeadTable& table) {
    return arena.permanent(std::ssize(table.sources) / table.terms, table.terms, DType::kInt32);
  };
  const HeadCounts own = heads_on_tp_rank(plan);
  const int cp = context_ranks(plan);
  return {place(deal_qkv(own, cp)), place(collect_qkv(own, cp)), place(deal_queries(own, cp))};
}

DecodingBuffers lay_out_decoding(const v1::Plan& plan, ActivationArena& arena) {
  const PassShape& shape = arena.shape();
  return {.sequences = arena.permanent(shape.tokens, 1, DType::kInt32),
          .last_rows = arena.permanent(shape.sequences, 1, DType::kInt32),
          .seeds = arena.permanent(shape.sequences, sizeof(uint64_t), DType::kByte),
          .sampled = arena.permanent(Mesh::of(plan).size(), shape.sequences, DType::kInt32)};
}

// Attention needs most. The other kernels keep partial sums there, and a float for each token.
int64_t kernel_workspace_bytes(const v1::Plan& plan, int64_t tokens) {
  return kPartialSumsBytes + kFloatBytes * tokens + attention_scratch_bytes(plan);
}

ActivationLayout lay_out(const v1::Plan& plan, const ModelSpec& model, int stage, InFlight in_flight,
                         decltype(lay_out_chunk)& take_chunk) {
  ActivationArena arena(pass_shape_of(plan));
  const PassShape& shape = arena.shape();
  ActivationLayout layout{.checkpointing = shape.checkpointing, .slots = in_flight.slots};

  for (Buffer* ids : {&layout.tokens, &layout.targets, &layout.positions})
    *ids = arena.saved("ids", Retention::kAlways, shape.tokens, 1, DType::kInt32);
  if (shape.mode != Mode::kDecoding) {
    for (Buffer* ids : {&layout.counted_rows, &layout.counted_indices})
      *ids = arena.saved("ids", Retention::kAlways, shape.tokens, 1, DType::kInt32);
  }
  if (shape.mode == Mode::kTraining && model.sparse_layers() > 0) {
    layout.sequence_starts =
        arena.saved("ids", Retention::kAlways, shape.cp * shape.tokens + 1, 1, DType::kInt32);
    layout.expert_loads =
        arena.permanent(model.sparse_layers(), plan.architecture().experts().count(), DType::kFloat32);
  }
  const int64_t bytes_of_ids = arena.slot_bytes();
  int64_t most_layers = 0;
  for (const ModelChunk& chunk : chunks_of(plan, stage)) {
    arena.rewind_slot(bytes_of_ids);
    layout.chunks.push_back(take_chunk(model, chunk, arena));
    most_layers = std::max(most_layers, chunk.layers.size());
  }

  layout.d_hidden = arena.gradient("d_hidden", shape.hidden_rows(), model.hidden_size());
  if (shape.is_sequence_parallel)
    layout.all_tokens = {arena.temporary("all_tokens.0", model.hidden_size()),
                         arena.gradient("all_tokens.1", model.hidden_size())};
  if (shape.cp > 1) layout.head_tables = lay_out_head_tables(plan, arena);
  if (model.has_adapters()) {
    layout.low_rank = arena.temporary("low_rank", model.low_rank_size());
    layout.d_low_rank = arena.gradient("d_low_rank", model.low_rank_size());
  }
  for (const RopeSpec& rope : model.ropes())
    layout.cos_sin_caches.push_back(
        arena.permanent(plan.sequence_length(), rope.rotated_dims(), DType::kFloat32));
  for (int i = 0; i < in_flight.boundary_buffers; ++i)
    layout.boundaries.push_back(arena.permanent(shape.hidden_rows(), model.hidden_size(), shape.dtype));
  if (shape.mode == Mode::kDecoding) {
    layout.decoding = lay_out_decoding(plan, arena);
    // A GPU's matmuls widen frozen weights there.
    if (is_on_gpus(plan) && frozen_dtype(plan) != shape.dtype)
      layout.kernel_workspace = arena.permanent(1, kPartialSumsBytes, DType::kByte);
  } else if (is_on_gpus(plan)) {
    layout.kernel_workspace = arena.permanent(1, kernel_workspace_bytes(plan, shape.tokens), DType::kByte);
    if (const int64_t bytes = regrouping_bytes(plan); bytes > 0)
      layout.regrouping = arena.permanent(1, bytes, DType::kByte);
  }
  layout.totals = arena.permanent(1, kTotalCount, DType::kFloat64);

  layout.shared_bytes = arena.shared_bytes();
  layout.slot_bytes = arena.slot_bytes();
  layout.bytes = arena.total_bytes(layout.slots);
  if (shape.checkpointing == Checkpointing::kOffload) {
    layout.offloaded_inputs_per_slot = most_layers + 1;
    layout.offloaded_input_bytes = shape.hidden_rows() * model.hidden_size() * size_of(shape.dtype);
    layout.offloaded_bytes =
        checked_bytes(layout.slots * layout.offloaded_inputs_per_slot, layout.offloaded_input_bytes);
  }
  return layout;
}

}  // namespace

ActivationLayout lay_out_activations(const v1::Plan& plan, const ModelSpec& model, int stage,
                                     InFlight in_flight) {
  return lay_out(plan, model, stage, in_flight, lay_out_chunk);
}

int64_t estimate_activation_bytes(const v1::Plan& plan, const ModelSpec& model, int stage,
                                  InFlight in_flight) {
  return lay_out(plan, model, stage, in_flight, sketch_chunk).bytes;
}

}  // namespace tlcoord
