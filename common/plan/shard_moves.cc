#include "common/plan/shard_moves.h"

#include <algorithm>
#include <array>

#include "common/plan/settings.h"
#include "common/plan/stages.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

// One block's part of a pass.
struct BlockStep {
  Compute compute;
  int64_t block = 0;
  bool reads_weights = false;
  bool writes_gradients = false;
};

// Cuts passes into steps.
class PassCutter {
 public:
  PassCutter(const v1::Plan& plan, const ModelSpec& model, int stage, const ShardBuffers& buffers, Mode mode)
      : model_(model),
        buffers_(buffers),
        chunks_(chunks_of(plan, stage)),
        mode_(mode),
        recomputes_layers_(checkpointing_of(plan) >= Checkpointing::kFull) {}

  std::vector<BlockStep> cut(const Compute& pass) const {
    const ModelChunk& chunk = chunks_[pass.pass.chunk];
    const bool is_deferred = pass.pass.kind == Pass::kWeightGradient;
    if (is_deferred && model_.has_adapters()) return {{pass}};  // LoRA defers nothing
    const Range blocks = is_deferred ? model_.blocks_of_layers(chunk.layers) : chunk.blocks(model_);
    std::vector<BlockStep> steps =
        pass.pass.kind == Pass::kForward ? forward(pass, blocks) : backward(pass, blocks);
    steps.back().compute.is_continued = false;
    return steps;
  }

 private:
  // In training the head does all of its work in the backward pass.
  std::vector<BlockStep> forward(const Compute& pass, Range blocks) const {
    std::vector<BlockStep> steps;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      BlockStep& step = steps.emplace_back(step_for(pass, block, Compute::Part::kWhole));
      if (mode_ == Mode::kTraining && block == model_.all_blocks().end - 1) step.reads_weights = false;
    }
    return steps;
  }

  std::vector<BlockStep> backward(const Compute& pass, Range blocks) const {
    std::vector<BlockStep> steps;
    for (int64_t block = blocks.end - 1; block >= blocks.begin; --block) {
      const Range layer = model_.layer_around(block);
      const bool is_recomputed_apart = recomputes_layers_ && layer.size() > 1;
      if (is_recomputed_apart && block == layer.end - 1) {
        for (int64_t each = layer.begin; each < layer.end; ++each)
          steps.push_back(step_for(pass, each, Compute::Part::kRecomputation));
      }
      BlockStep& step = steps.emplace_back(step_for(
          pass, block, is_recomputed_apart ? Compute::Part::kAfterRecomputation : Compute::Part::kWhole));
      step.writes_gradients = buffers_.by_block.at(block).gradient_elements > 0;
      if (block == 0) step.reads_weights = false;  // the embedding's gradient does not depend on it
    }
    return steps;
  }

  BlockStep step_for(Compute compute, int64_t block, Compute::Part part) const {
    compute.blocks = Range{block, block + 1};
    compute.is_continued = true;
    compute.part = part;
    return {compute, block, buffers_.by_block.at(block).weight_bytes > 0};
  }

  const ModelSpec& model_;
  const ShardBuffers& buffers_;
  std::vector<ModelChunk> chunks_;
  Mode mode_;
  bool recomputes_layers_;
};

constexpr int64_t kNoBlock = -1;

// A block's place in a buffer.
struct Placed {
  int64_t block = kNoBlock;
  Range span;

  explicit operator bool() const { return block != kNoBlock; }
};

// At the end of the buffer that `other` leaves free. Nothing if the two do not fit together.
std::optional<Range> beside(const Placed& other, int64_t size, int64_t capacity) {
  if (other.span.size() + size > capacity) return std::nullopt;
  return other && other.span.begin == 0 ? Range{capacity - size, capacity} : Range{0, size};
}

// Writes the new program, one step at a time. A wait covers all that is in flight, so each step first waits
// for what ran beside the step before it, and only then starts what runs beside itself.
class MoveWriter {
 public:
  MoveWriter(const ShardBuffers& buffers, std::vector<Instruction>& out) : buffers_(buffers), out_(out) {}

  // `next_read` is the next other block whose weights will be read.
  void add(BlockStep step, int64_t next_read) {
    BlockPlace place{.block = step.block};
    if (step.reads_weights) place.weights_at = make_weights_ready(step.block);
    Placed gradients;
    if (step.writes_gradients) {
      gradients = make_room_for_gradients(step.block);
      place.gradients_at = gradients.span.begin;
    }
    if (complete_ && reducing_) await();  // one reduction is in flight at a time
    if (step.reads_weights && next_read != kNoBlock) prefetch(next_read);
    start_reduction();
    step.compute.place = place;
    out_.emplace_back(step.compute);
    complete_ = gradients;
  }

  void finish() {
    if (reducing_) await();
    start_reduction();
    if (reducing_) await();
  }

 private:
  int64_t make_weights_ready(int64_t block) {
    if (other_.block == block) std::swap(current_, other_);
    if (current_.block != block) {
      other_ = {};
      current_ = gather(block, {0, buffers_.by_block.at(block).weight_bytes});
    }
    if (gathering_ == block) await();
    return current_.span.begin;
  }

  void prefetch(int64_t block) {
    if (other_.block == block) return;
    if (const auto span =
            beside(current_, buffers_.by_block.at(block).weight_bytes, buffers_.size.weight_bytes))
      other_ = gather(block, *span);
  }

  Placed gather(int64_t block, Range span) {
    out_.emplace_back(ShardMove{ShardMove::kGather, block, span.begin});
    gathering_ = block;
    return {block, span};
  }

  Placed make_room_for_gradients(int64_t block) {
    const int64_t size = buffers_.by_block.at(block).gradient_elements;
    if (reducing_) await();
    if (const auto span = beside(complete_, size, buffers_.size.gradient_elements)) return {block, *span};
    finish();
    return {block, {0, size}};
  }

  void start_reduction() {
    if (!complete_) return;
    out_.emplace_back(ShardMove{ShardMove::kReduceScatter, complete_.block, complete_.span.begin});
    reducing_ = std::exchange(complete_, {});
  }

  void await() {
    out_.emplace_back(ShardMove{ShardMove::kAwait});
    if (reducing_)
      out_.emplace_back(ShardMove{ShardMove::kAccumulate, reducing_.block, reducing_.span.begin});
    reducing_ = {};
    gathering_ = kNoBlock;
  }

  const ShardBuffers& buffers_;
  std::vector<Instruction>& out_;
  Placed current_;                // the weights that were read last
  Placed other_;                  // those at the buffer's other end
  int64_t gathering_ = kNoBlock;  // the block whose weights are in flight
  Placed complete_;               // gradients whose reduction has not started
  Placed reducing_;
};

// For each step, the next other block whose weights are read.
std::vector<int64_t> next_reads(const std::vector<BlockStep>& steps) {
  std::vector<int64_t> next(steps.size(), kNoBlock);
  size_t reader = steps.size();  // the first later step that reads any
  for (size_t index = steps.size(); index-- > 0;) {
    if (reader < steps.size())
      next[index] = steps[reader].block != steps[index].block ? steps[reader].block : next[reader];
    if (steps[index].reads_weights) reader = index;
  }
  return next;
}

}  // namespace

ShardBuffers lay_out_shard_buffers(const v1::Plan& plan, const ParameterLayout& layout) {
  ShardBuffers buffers;
  Footprint before;
  for (const auto& [block, runs] : layout.by_block) {
    Footprint& own = buffers.by_block[block];
    own.gradient_elements = runs.trained_elements();
    if (shards_weights(plan))
      own.weight_bytes = runs.frozen_bytes() + runs.trained_elements() * size_of(working_dtype(plan));
    buffers.size = {
        std::max(buffers.size.weight_bytes, before.weight_bytes + own.weight_bytes),
        std::max(buffers.size.gradient_elements, before.gradient_elements + own.gradient_elements)};
    before = own;
  }
  return buffers;
}

Program with_shard_moves(const Program& program, const v1::Plan& plan, const ModelSpec& model, int stage,
                         const ShardBuffers& buffers, Mode mode) {
  const PassCutter cutter(plan, model, stage, buffers, mode);
  std::vector<BlockStep> steps;
  std::vector<size_t> ends;  // of each instruction's steps
  for (const Instruction& instruction : program.instructions) {
    if (const auto* pass = std::get_if<Compute>(&instruction))
      std::ranges::move(cutter.cut(*pass), std::back_inserter(steps));
    ends.push_back(steps.size());
  }
  const std::vector<int64_t> next = next_reads(steps);

  Program moved{.slots = program.slots, .boundary_buffers = program.boundary_buffers};
  MoveWriter writer(buffers, moved.instructions);
  size_t step = 0;
  for (size_t index = 0; index < ends.size(); ++index) {
    if (step == ends[index]) moved.instructions.push_back(program.instructions[index]);
    for (; step < ends[index]; ++step) writer.add(steps[step], next[step]);
  }
  writer.finish();
  return moved;
}

}  // namespace tlcoord
