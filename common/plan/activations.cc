#include "common/plan/activations.h"

#include "common/base/error.h"
#include "common/plan/attention.h"
#include "common/plan/settings.h"
#include "common/spec/architecture.h"

namespace tlcoord {
namespace {

constexpr int64_t kAlignmentBytes = 256;
// A large vocabulary's logits would dwarf the rest. A GPU needs more at once to keep its products fast.
constexpr int64_t kLogitsAtOnceOnCpu = 64 << 20;
constexpr int64_t kLogitsAtOnceOnGpu = 1 << 30;
constexpr int64_t kLeastHeadRows = 128;  // below this the head's products are slow
constexpr int64_t kMaxBytes = int64_t{1} << 53;

void refuse_if_absurd(bool is_absurd) {
  if (is_absurd)
    throw JobError("train.micro_batch_size",
                   "the activations would take petabytes; use a smaller model or micro-batch");
}

class Allocator {
 public:
  explicit Allocator(DType working) : working_(working) {}

  void begin_slot() { is_in_slot_ = true; }

  Region take(int64_t rows, int64_t cols) { return take(rows, cols, working_); }
  Region take(int64_t rows, int64_t cols, DType dtype) {
    refuse_if_absurd(rows > (kMaxBytes - used_) / cols / size_of(dtype));
    const Region region{used_, dtype, rows, cols, is_in_slot_};
    used_ += round_up(rows * cols * size_of(dtype), kAlignmentBytes);
    return region;
  }
  int64_t used() const { return used_; }

 private:
  DType working_;
  int64_t used_ = 0;
  bool is_in_slot_ = false;
};

struct Sizes {
  explicit Sizes(const v1::Plan& plan)
      : tokens(plan.task() == v1::TASK_GENERATE
                   ? plan.pass_tokens()
                   : int64_t{largest_micro_batch(plan)} * plan.sequence_length()),
        width(plan.architecture().width()),
        attention(query_width(plan.architecture()) / plan.tp()),
        keys(key_width(plan.architecture()) / plan.tp()),
        heads(plan.architecture().heads() / plan.tp()),
        mlp(plan.architecture().mlp_width() / plan.tp()),
        up(has_gate(plan.architecture()) ? 2 * mlp : mlp) {}

  int64_t tokens, width, attention, keys, heads, mlp, up;
};

// What a norm or an activation function gives again at little cost.
void lay_out_cheap(Allocator& arena, const Sizes& size, LayerRegions& layer) {
  layer.attention_normed = arena.take(size.tokens, size.width);
  layer.attention_norm_stats = arena.take(size.tokens, 2, DType::kFloat32);
  layer.mlp_normed = arena.take(size.tokens, size.width);
  layer.mlp_norm_stats = arena.take(size.tokens, 2, DType::kFloat32);
  layer.activated = arena.take(size.tokens, size.mlp);
}

// What takes a product to make.
void lay_out_costly(Allocator& arena, const Sizes& size, const v1::Architecture& model, LayerRegions& layer) {
  const auto head_norm = [&](int64_t width) -> HeadNormRegions {
    if (!has_head_norms(model)) return {};
    return {arena.take(size.tokens, width),
            arena.take(size.tokens, 2 * width / head_width(model), DType::kFloat32)};
  };
  layer.qkv = arena.take(size.tokens, size.attention + 2 * size.keys);
  layer.head_norms = {head_norm(size.attention), head_norm(size.keys)};
  layer.attended = arena.take(size.tokens, size.attention);
  layer.log_sum_exp = arena.take(size.tokens, size.heads, DType::kFloat32);
  layer.middle = arena.take(size.tokens, size.width);
  layer.up = arena.take(size.tokens, size.up);
}

// Each strategy keeps one thing less in the slots. Without a backward pass nothing is kept.
void lay_out_slot(Allocator& arena, const Sizes& size, const v1::Plan& plan, int64_t layers,
                  ActivationLayout& layout) {
  const v1::MemoryStrategy strategy =
      plan.task() == v1::TASK_TRAIN ? strategy_of(plan) : v1::MEMORY_STRATEGY_EXTREME;
  const bool keeps_cheap = strategy < v1::MEMORY_STRATEGY_STANDARD;
  const bool keeps_costly = strategy < v1::MEMORY_STRATEGY_AGGRESSIVE;
  const bool keeps_inputs = strategy < v1::MEMORY_STRATEGY_EXTREME;
  LayerRegions shared;
  if (!keeps_cheap) lay_out_cheap(arena, size, shared);
  if (!keeps_costly) lay_out_costly(arena, size, plan.architecture(), shared);
  SlotRegions& slot = layout.slot;
  slot.layers.assign(layers, shared);
  slot.residual.assign(layers + 1, keeps_inputs ? Region() : arena.take(size.tokens, size.width));

  const int64_t begin = arena.used();
  arena.begin_slot();
  slot.tokens = arena.take(size.tokens, 1, DType::kInt32);
  slot.targets = arena.take(size.tokens, 1, DType::kInt32);
  for (Region& residual : slot.residual) {
    if (keeps_inputs) residual = arena.take(size.tokens, size.width);
  }
  for (LayerRegions& layer : slot.layers) {
    if (keeps_cheap) lay_out_cheap(arena, size, layer);
    if (keeps_costly) lay_out_costly(arena, size, plan.architecture(), layer);
  }
  layout.slot_bytes = arena.used() - begin;
}

void lay_out_gradients(Allocator& arena, const Sizes& size, ScratchRegions& scratch) {
  scratch.d_residual = arena.take(size.tokens, size.width);
  scratch.d_normed = arena.take(size.tokens, size.width);
  scratch.d_qkv = arena.take(size.tokens, size.attention + 2 * size.keys);
  scratch.d_attended = arena.take(size.tokens, size.attention);
  scratch.d_up = arena.take(size.tokens, size.up);
  if (size.up > size.mlp) scratch.d_activated = arena.take(size.tokens, size.mlp);
}

GenerationRegions lay_out_generation(Allocator& arena, const Sizes& size, const v1::Plan& plan,
                                     int64_t layers) {
  const int64_t batch = plan.micro_batch_size();
  GenerationRegions regions{.sequences = arena.take(size.tokens, 1, DType::kInt32),
                            .positions = arena.take(size.tokens, 1, DType::kInt32),
                            .last_rows = arena.take(batch, 1, DType::kInt32),
                            .keys = arena.take(batch, sizeof(uint64_t), DType::kByte),
                            .picks = arena.take(Mesh::of(plan).size(), batch, DType::kInt32)};
  const int64_t entries = batch * plan.micro_batches() * round_up(plan.sequence_length(), kCacheBlock);
  // A CPU computes on fp32 copies, and must not copy a whole cache for each token.
  const DType dtype = is_on_gpus(plan) ? working_dtype(plan) : DType::kFloat32;
  while (std::ssize(regions.caches) < layers)
    regions.caches.push_back(arena.take(entries, 2 * size.keys, dtype));
  return regions;
}

void lay_out_head(Allocator& arena, const Sizes& size, const v1::Plan& plan, ScratchRegions& scratch) {
  const int64_t vocabulary = padded_vocabulary_shard(plan.architecture().vocabulary(), plan.tp());
  const int64_t at_once = is_on_gpus(plan) ? kLogitsAtOnceOnGpu : kLogitsAtOnceOnCpu;
  const int64_t chunks = ceil_div(size.tokens, std::max(kLeastHeadRows, at_once / vocabulary));
  // Picking a token takes every shard's logits.
  const int64_t rows = plan.task() == v1::TASK_GENERATE ? int64_t{plan.tp()} * plan.micro_batch_size()
                                                        : ceil_div(size.tokens, chunks);
  scratch.final_normed = arena.take(size.tokens, size.width);
  scratch.final_norm_stats = arena.take(size.tokens, 2, DType::kFloat32);
  scratch.logits = arena.take(rows, vocabulary);
  scratch.logit_stats = arena.take(plan.tp() * rows, 3, DType::kFloat32);
}

// Attention needs most. The other kernels keep partial sums there, and a float for each token.
int64_t kernel_scratch_bytes(const v1::Plan& plan, const Sizes& size) {
  constexpr int64_t kPartialSumsBytes = 8 << 20;
  return kPartialSumsBytes + 4 * size.tokens + attention_scratch_bytes(plan);
}

}  // namespace

ActivationLayout lay_out_activations(const v1::Plan& plan, int stage, const Program& program) {
  const v1::Architecture& model = plan.architecture();
  const Sizes size(plan);
  int64_t layers = 0;
  for (const Chunk& each : chunks_of(plan, stage)) layers = std::max(layers, each.layers.size());
  const bool has_backward = plan.task() == v1::TASK_TRAIN;
  Allocator arena(working_dtype(plan));
  ActivationLayout layout;

  ScratchRegions& scratch = layout.scratch;
  if (has_backward) lay_out_gradients(arena, size, scratch);
  if (has_head_norms(model))
    scratch.heads = {arena.take(size.tokens, size.attention), arena.take(size.tokens, size.attention)};
  if (model.has_rotary())
    scratch.angles = arena.take(plan.sequence_length(), head_width(model), DType::kFloat32);
  if (plan.task() == v1::TASK_GENERATE) {
    layout.generation = lay_out_generation(arena, size, plan, layers);
  } else if (is_on_gpus(plan)) {
    scratch.kernels = arena.take(1, kernel_scratch_bytes(plan, size), DType::kByte);
  }
  scratch.totals = arena.take(1, kTotalCount, DType::kFloat64);
  for (int i = 0; i < program.boundary_buffers; ++i)
    scratch.boundaries.push_back(arena.take(size.tokens, size.width));
  if (stage == plan.pp() - 1) lay_out_head(arena, size, plan, scratch);
  lay_out_slot(arena, size, plan, layers, layout);

  layout.slots = program.slots;
  refuse_if_absurd(layout.slots > kMaxBytes / layout.slot_bytes);
  layout.bytes = arena.used() + (layout.slots - 1) * layout.slot_bytes;
  if (strategy_of(plan) == v1::MEMORY_STRATEGY_EXTREME) {
    const int64_t input_bytes = size.tokens * size.width * size_of(working_dtype(plan));
    refuse_if_absurd(layout.slots * (layers + 1) > kMaxBytes / input_bytes);
    layout.spilled_bytes = layout.slots * (layers + 1) * input_bytes;
  }
  return layout;
}

}  // namespace tlcoord
