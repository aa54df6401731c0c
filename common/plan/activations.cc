#include "common/plan/activations.h"

#include "common/plan/attention.h"
#include "common/plan/mesh.h"
#include "common/plan/settings.h"

namespace tlcoord {
namespace {

// A large vocabulary's logits would dwarf the rest. A GPU needs more at once to keep its matmuls fast.
constexpr int64_t kLogitsAtOnceOnCpu = 64 << 20;
constexpr int64_t kLogitsAtOnceOnGpu = 1 << 30;
constexpr int64_t kPartialSumsBytes = 8 << 20;

PassShape pass_shape_of(const v1::Plan& plan) {
  PassShape shape{.mode = mode_of(plan),
                  .checkpointing = checkpointing_of(plan),
                  .dtype = working_dtype(plan),
                  .tp = plan.tp(),
                  .tokens = int64_t{largest_micro_batch(plan)} * plan.sequence_length(),
                  .logits_at_once = is_on_gpus(plan) ? kLogitsAtOnceOnGpu : kLogitsAtOnceOnCpu};
  if (shape.mode != Mode::kDecoding) return shape;
  shape.tokens = plan.pass_tokens();
  shape.sequences = plan.micro_batch_size();
  shape.cached_tokens =
      shape.sequences * plan.micro_batches() * round_up(plan.sequence_length(), kCacheBlock);
  // A CPU computes on fp32 copies, and must not copy a whole cache for each token.
  shape.cache_dtype = is_on_gpus(plan) ? shape.dtype : DType::kFloat32;
  return shape;
}

ChunkBuffers lay_out_chunk(const ModelSpec& model, const ModelChunk& chunk, ActivationArena& arena) {
  ChunkBuffers buffers{.blocks = chunk.blocks(model)};
  buffers.of_blocks.reserve(buffers.blocks.size());
  for (int64_t block = buffers.blocks.begin; block <= buffers.blocks.end; ++block) {
    if (block == 0 || block == model.all_blocks().end) {
      buffers.hidden.emplace_back();
    } else if (model.layer_around(block).begin == block) {
      buffers.hidden.push_back(arena.saved("layer input", Retention::kLayerInput, model.hidden_size()));
    } else {
      buffers.hidden.push_back(arena.saved("within a layer", Retention::kCostly, model.hidden_size()));
    }
    if (block < buffers.blocks.end) buffers.of_blocks.push_back(model.buffers_of(block, arena));
  }
  return buffers;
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

}  // namespace

ActivationLayout lay_out_activations(const v1::Plan& plan, const ModelSpec& model, int stage,
                                     InFlight in_flight) {
  ActivationArena arena(pass_shape_of(plan));
  const PassShape& shape = arena.shape();
  ActivationLayout layout{.checkpointing = shape.checkpointing, .slots = in_flight.slots};

  for (Buffer* ids : {&layout.tokens, &layout.targets, &layout.positions})
    *ids = arena.saved("ids", Retention::kAlways, 1, DType::kInt32);
  if (shape.mode != Mode::kDecoding) {
    for (Buffer* ids : {&layout.counted_rows, &layout.counted_indices})
      *ids = arena.saved("ids", Retention::kAlways, 1, DType::kInt32);
  }
  const int64_t bytes_of_ids = arena.slot_bytes();
  int64_t most_layers = 0;
  for (const ModelChunk& chunk : chunks_of(plan, stage)) {
    arena.rewind_slot(bytes_of_ids);
    layout.chunks.push_back(lay_out_chunk(model, chunk, arena));
    most_layers = std::max(most_layers, chunk.layers.size());
  }

  layout.d_hidden = arena.gradient("d_hidden", model.hidden_size());
  if (model.has_adapters()) {
    layout.low_rank = arena.temporary("low_rank", model.low_rank_size());
    layout.d_low_rank = arena.gradient("d_low_rank", model.low_rank_size());
  }
  for (const RopeSpec& rope : model.ropes())
    layout.cos_sin_caches.push_back(
        arena.permanent(plan.sequence_length(), rope.rotated_dims(), DType::kFloat32));
  for (int i = 0; i < in_flight.boundary_buffers; ++i)
    layout.boundaries.push_back(arena.permanent(shape.tokens, model.hidden_size(), shape.dtype));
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
    layout.offloaded_input_bytes = shape.tokens * model.hidden_size() * size_of(shape.dtype);
    layout.offloaded_bytes =
        checked_bytes(layout.slots * layout.offloaded_inputs_per_slot, layout.offloaded_input_bytes);
  }
  return layout;
}

}  // namespace tlcoord
