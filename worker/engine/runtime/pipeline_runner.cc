#include "worker/engine/runtime/pipeline_runner.h"

#include <cmath>
#include <numeric>

#include "common/plan/attention.h"
#include "common/plan/settings.h"
#include "proto/job/communication.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

bool moves_shards(const v1::Plan& plan, Mode mode) {
  return mode == Mode::kTraining ? shards_gradients(plan) : shards_weights(plan);
}

std::string name_of(Pass pass, bool has_chunks) {
  constexpr std::array kKinds = {"forward", "backward", "backward", "weight gradients"};
  return fmt::format("{} {}{}", kKinds.at(pass.kind), pass.micro_batch,
                     has_chunks ? fmt::format(" in chunk {}", pass.chunk) : "");
}

}  // namespace

PipelineRunner::PipelineRunner(const v1::Plan& plan, Device& device, Groups& groups,
                               const Parameters& parameters)
    : plan_(plan),
      device_(device),
      groups_(groups),
      longest_program_(programs_of(plan)[groups.at[Axis::kPp]]),
      model_(plan, {longest_program_.slots, longest_program_.boundary_buffers}, device, groups, parameters),
      shard_buffers_(parameters.shard_buffers()),
      mover_(device, groups.data(), parameters, plan.communication().overlap()),
      idle_(idle_micro_batch(plan, groups.at[Axis::kCp])) {}

void PipelineRunner::prepare_kernels() {
  if (uses_cudnn(plan_)) device_.model_kernels().prepare_attention(attention_problems(plan_));
}

Batch PipelineRunner::read_batch(Mode mode, const SampleSource& source, int64_t first,
                                 const BatchPartition& partition) const {
  std::vector<int64_t> tokens(std::accumulate(partition.shares.begin(), partition.shares.end(), int64_t{0}));
  for (int64_t index = 0; index < std::ssize(tokens); ++index) tokens[index] = source.tokens(first + index);
  std::vector<TokenSample> samples;
  for (const int64_t index : partition.samples_of(groups_.at[Axis::kDp], tokens))
    samples.push_back(source.read(first + index));
  Batch batch{mode, pack_micro_batches(samples, partition.micro_batch_size, plan_, groups_.at[Axis::kCp]),
              std::accumulate(tokens.begin(), tokens.end(), int64_t{0})};
  if (std::ranges::count(tokens, plan_.sequence_length()) == std::ssize(tokens))
    batch.most_parts = ceil_div(std::ranges::max(partition.shares), partition.micro_batch_size);
  for (const TokenSample& sample : samples) {
    batch.sequences += std::ssize(sample.lengths);
    batch.counted_tokens += std::ssize(sample.targets) - std::ranges::count(sample.targets, kIgnoredTarget);
  }
  return batch;
}

Batch PipelineRunner::read_for_scoring(const SampleSource& source, Range samples) const {
  return read_batch(Mode::kScoring, source, samples.begin, BatchPartition::evenly(samples.size(), plan_));
}

StepResult PipelineRunner::evaluate(const Batch& batch, Votes votes) {
  const BatchAgreement agreement = agree_on(batch);
  run(program_for(batch, agreement), batch, agreement, {});
  sum_totals(votes);
  return read_totals();
}

BatchAgreement PipelineRunner::agree_on(const Batch& batch) {
  const bool trains = batch.mode == Mode::kTraining;
  const BatchAgreement own{static_cast<int>(batch.parts.size()), batch.sequences, batch.counted_tokens};
  const bool has_aux_loss = trains && plan_.architecture().has_experts();
  if (!has_aux_loss && !moves_shards(plan_, batch.mode) && expert_ranks(plan_) == 1)
    return {.most_parts = own.most_parts};
  if (!has_aux_loss && batch.most_parts) return {.most_parts = *batch.most_parts};

  BatchAgreement all;
  for (const BatchAgreement& each : groups_.gather(own)) {
    all.most_parts = std::max(all.most_parts, each.most_parts);
    all.sequences += each.sequences;
    all.counted_tokens += each.counted_tokens;
  }
  const int ranks_in_replica = groups_.world().size() / plan_.dp();
  return {all.most_parts, all.sequences / ranks_in_replica, all.counted_tokens / ranks_in_replica};
}

Program PipelineRunner::program_for(const Batch& batch, const BatchAgreement& agreement) const {
  const bool trains = batch.mode == Mode::kTraining;
  // Chats of several sequences can need more micro-batches than the plan has memory for at once.
  const auto with = [&](int count) {
    return in_rounds(longest_program_, most_micro_batches(plan_), count, /*only_forward=*/!trains);
  };
  // A replica's experts serve the others too, so it makes up for missing micro-batches with idle ones.
  const int own = expert_ranks(plan_) > 1 ? agreement.most_parts : static_cast<int>(batch.parts.size());
  if (!moves_shards(plan_, batch.mode)) return with(own);

  // A replica with fewer micro-batches than another still takes part in the collectives of all.
  TL_ASSERT(own <= agreement.most_parts);
  Program program = with_shard_moves(with(agreement.most_parts), plan_, model_.spec(), groups_.at[Axis::kPp],
                                     shard_buffers_, batch.mode);
  verify_shard_moves(program, shard_buffers_);  // the planner saw only an even batch
  return part_of(std::move(program), own);
}

std::vector<Range> PipelineRunner::blocks_of_chunks() const {
  std::vector<Range> blocks;
  for (const ChunkBuffers& each : model_.layout().chunks) blocks.push_back(each.blocks);
  return blocks;
}

void PipelineRunner::run(const Program& program, const Batch& batch, const BatchAgreement& agreement,
                         const std::function<void(const Bucket&)>& reduce) {
  TL_ASSERT(program.slots <= model_.layout().slots);
  const std::array<double, kTotalCount> zeros{};
  device_.upload(zeros.data(), model_.workspace().totals(kLossSum, kTotalCount));
  if (batch.mode == Mode::kTraining && expert_loads()) {
    device_.clear(expert_loads());
    extra_work_ = 0;
    // The update divides all gradients by the counted tokens, but this loss is a mean over sequences and
    // layers.
    const auto tokens = static_cast<double>(std::max<int64_t>(1, agreement.counted_tokens));
    const auto terms = static_cast<double>(agreement.sequences * model_.spec().sparse_layers());
    aux_factor_ = static_cast<float>(plan_.architecture().experts().aux_loss_coefficient() * tokens / terms);
  }
  for (const Instruction& instruction : program.instructions) {
    if (const auto* pass = std::get_if<Compute>(&instruction)) {
      compute(*pass, batch);
    } else if (const auto* transfers = std::get_if<Exchange>(&instruction)) {
      exchange(*transfers, batch);
    } else if (const auto* move = std::get_if<ShardMove>(&instruction)) {
      move_shards(*move);
    } else {
      reduce(std::get<Reduce>(instruction).bucket);
    }
  }
}

void PipelineRunner::compute(const Compute& instruction, const Batch& batch) {
  const Pass pass = instruction.pass;
  const MicroBatch& part = part_at(batch, pass.micro_batch);
  Frame frame = frame_for(batch.mode, instruction.slot, part);
  frame.place = instruction.place.value_or(BlockPlace());
  Decoder& decoder = model_.decoders()[pass.chunk];
  const Range blocks = instruction.blocks.value_or(decoder.blocks());
  const Tensor received = boundary(instruction.input, part);
  const Tensor to_send = boundary(instruction.output, part);
  if (groups_.timeline.is_recording()) groups_.timeline.compute(name_of(pass, model_.decoders().size() > 1));

  switch (pass.kind) {
    case Pass::kForward:
      if (blocks.begin == decoder.blocks().begin) {
        device_.upload(part.positions.data(), frame.batch.positions);
        if (const auto& routing = frame.batch.routing)
          device_.upload(part.sequence_starts.data(), routing->sequence_starts);
        const bool has_embedding_or_head = !received || !to_send;
        if (has_embedding_or_head) upload_samples(part, frame.batch);
      }
      return decoder.forward(frame, blocks, received, to_send);
    case Pass::kBackward:
    case Pass::kInputGradient:
      if (instruction.part == Compute::Part::kRecomputation) return decoder.recompute(frame, blocks.begin);
      return decoder.backward(frame, blocks, received, to_send,
                              instruction.part == Compute::Part::kAfterRecomputation);
    case Pass::kWeightGradient: return decoder.deferred_backward(frame, blocks);
  }
}

void PipelineRunner::exchange(const Exchange& instruction, const Batch& batch) {
  std::vector<Message> messages;
  for (const Transfer& transfer : instruction.transfers)
    messages.push_back({transfer.is_send, transfer.peer,
                        boundary(transfer.buffer, part_at(batch, transfer.pass.micro_batch))});
  groups_.timeline.compute("");
  groups_[Axis::kPp].exchange(std::move(messages), device_.compute_stream());
}

void PipelineRunner::move_shards(const ShardMove& move) {
  if (groups_.timeline.is_recording())
    groups_.timeline.compute(move.kind == ShardMove::kAwait ? "" : "shard copies");
  mover_.run(move);
}

const MicroBatch& PipelineRunner::part_at(const Batch& batch, int index) const {
  return index < std::ssize(batch.parts) ? batch.parts[index] : idle_;
}

Tensor PipelineRunner::boundary(int buffer, const MicroBatch& part) const {
  return buffer == kNoBuffer ? Tensor() : model_.boundary(buffer, part.tokens());
}

Frame PipelineRunner::frame_for(Mode mode, int slot, const MicroBatch& part) {
  Frame frame = model_.frame(mode, slot, part.tokens());
  TokenBatch& batch = frame.batch;
  batch.sequence_length = plan_.sequence_length();
  batch.sequence_tokens = std::accumulate(part.lengths.begin(), part.lengths.end(), int64_t{0});
  const bool is_packed = std::ssize(part.lengths) * plan_.sequence_length() != batch.sequence_tokens;
  if (is_packed) batch.packed_lengths = part.lengths;
  batch.targets = batch.targets.first_rows(std::ssize(part.targets));
  if (!part.counted_rows.empty()) {
    batch.counted = {.rows = frame[model_.layout().counted_rows].first_rows(batch.targets.rows),
                     .indices = frame[model_.layout().counted_indices]};
  }
  if (mode == Mode::kTraining && expert_loads()) {
    batch.routing = {
        .sequence_starts =
            frame.whole(model_.layout().sequence_starts).first_rows(std::ssize(part.sequence_starts)),
        .aux_factor = aux_factor_,
        .aux_loss_sum = total(kAuxLossSum),
        .extra_work = &extra_work_};
  }
  return frame;
}

void PipelineRunner::upload_samples(const MicroBatch& part, const TokenBatch& batch) {
  device_.upload(part.inputs.data(), batch.tokens);
  device_.upload(part.targets.data(), batch.targets);
  if (!batch.counted) return;
  device_.upload(part.counted_rows.data(), batch.counted->rows);
  device_.upload(part.counted_indices.data(), batch.counted->indices);
}

void PipelineRunner::sum_totals(Votes votes) {
  const std::array<bool, 4> cast = {votes.stop, votes.save, votes.still_writing, votes.no_snapshot};
  std::array<double, cast.size()> counts{};
  std::copy(cast.begin(), cast.end(), counts.begin());
  device_.upload(counts.data(), model_.workspace().totals(kVotesToStop, counts.size()));
  groups_.world().all_reduce(model_.workspace().totals(kLossSum, kTotalCount), Reduction::kSum,
                             device_.compute_stream());
}

StepResult PipelineRunner::read_totals() {
  std::array<double, kTotalCount> totals{};
  device_.download(model_.workspace().totals(kLossSum, kTotalCount), totals.data());
  return {.loss_sum = totals[kLossSum],
          .tokens = totals[kCountedTokens],
          .gradient_norm = std::sqrt(totals[kGradientSquares]) / std::max(1.0, totals[kCountedTokens]),
          .votes = {totals[kVotesToStop] > 0, totals[kVotesToSave] > 0, totals[kVotesStillWriting] > 0,
                    totals[kVotesAgainstSnapshot] > 0},
          .aux_loss_sum = totals[kAuxLossSum]};
}

}  // namespace tlcoord
