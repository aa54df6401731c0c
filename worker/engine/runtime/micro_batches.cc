#include "worker/engine/runtime/micro_batches.h"

#include <algorithm>
#include <optional>
#include <queue>
#include <span>

#include "common/base/arithmetic.h"
#include "common/plan/settings.h"
#include "common/plan/zero.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

// cuBLAS picks a kernel for each shape, and is fastest on whole tiles. So on a GPU, the rows of a micro-batch
// and those of its logits are rounded up to this.
constexpr int64_t kGpuRowMultiple = 128;
constexpr int64_t kMicroBatchesPerStage = 4;  // keeps the pipeline bubble under a fifth

struct Sequence {
  std::span<const int32_t> inputs;
  std::span<const int32_t> targets;
};
using Sequences = std::vector<Sequence>;

void add_sequences_of(const TokenSample& sample, Sequences& sequences) {
  size_t first = 0;
  for (const int32_t length : sample.lengths) {
    sequences.push_back(
        {std::span(sample.inputs).subspan(first, length), std::span(sample.targets).subspan(first, length)});
    first += length;
  }
}

std::vector<Sequences> in_order(const std::vector<TokenSample>& samples, int size) {
  std::vector<Sequences> bins(ceil_div(std::ssize(samples), size));
  for (size_t index = 0; index < samples.size(); ++index)
    add_sequences_of(samples[index], bins[index / size]);
  return bins;
}

// Gives each sequence to the bin with the fewest tokens so far. Nothing if one overflows.
std::optional<std::vector<Sequences>> deal(const Sequences& longest_first, int64_t count, int64_t capacity) {
  std::vector<Sequences> bins(count);
  using Load = std::pair<int64_t, int64_t>;  // tokens, bin
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int64_t bin = 0; bin < count; ++bin) loads.emplace(0, bin);
  for (const Sequence& sequence : longest_first) {
    const auto [tokens, bin] = loads.top();
    if (tokens + std::ssize(sequence.inputs) > capacity) return std::nullopt;
    loads.pop();
    loads.emplace(tokens + std::ssize(sequence.inputs), bin);
    bins[bin].push_back(sequence);
  }
  return bins;
}

std::vector<Sequences> balanced(const std::vector<TokenSample>& samples, int size, const v1::Plan& plan) {
  Sequences sequences;
  int64_t tokens = 0;
  for (const TokenSample& sample : samples) {
    add_sequences_of(sample, sequences);
    tokens += std::ssize(sample.inputs);
  }
  std::ranges::stable_sort(sequences, std::greater<>(),
                           [](const Sequence& sequence) { return sequence.inputs.size(); });
  const int64_t capacity = int64_t{size} * plan.sequence_length();
  const int64_t for_pipeline =
      plan.pp() > 1 ? std::min(ceil_div(std::ssize(samples), size), kMicroBatchesPerStage * plan.pp()) : 1;
  // With a bin for each sequence, none overflows.
  for (int64_t count = std::max(ceil_div(tokens, capacity), for_pipeline);; count += 1 + count / 32) {
    if (auto bins = deal(sequences, std::min(count, std::ssize(sequences)), capacity))
      return *std::move(bins);
  }
}

void append(const Sequence& sequence, MicroBatch& part) {
  const auto length = static_cast<int32_t>(sequence.inputs.size());
  part.inputs.insert(part.inputs.end(), sequence.inputs.begin(), sequence.inputs.end());
  part.targets.insert(part.targets.end(), sequence.targets.begin(), sequence.targets.end());
  for (int32_t position = 0; position < length; ++position) part.positions.push_back(position);
  part.lengths.push_back(length);
}

// With sequences that have no loss.
void fill_up(int64_t tokens, int64_t longest, MicroBatch& part) {
  while (part.tokens() < tokens) {
    const int64_t length = std::min(tokens - part.tokens(), longest);
    append({std::vector<int32_t>(length, 0), std::vector<int32_t>(length, -1)}, part);
  }
}

// Pads the tokens so that all ranks get equal parts, and keeps one CP rank's. Attention skips the padding.
void keep_own_tokens(const v1::Plan& plan, int cp_rank, MicroBatch& part) {
  const int64_t padded = round_up(part.tokens(), token_granule(plan));
  const Range own = even_share(padded, context_ranks(plan), cp_rank);
  const auto keep = [&](std::vector<int32_t>& values, int32_t padding) {
    values.resize(padded, padding);
    values = {values.begin() + own.begin, values.begin() + own.end};
  };
  keep(part.inputs, 0);
  keep(part.positions, 0);
  keep(part.targets, -1);
  for (int32_t& start : part.sequence_starts)
    start = static_cast<int32_t>(std::clamp<int64_t>(start - own.begin, 0, own.size()));
}

// There is at least one row, so that no kernel or collective is empty.
void select_counted_rows(int64_t multiple, MicroBatch& part) {
  const int64_t counted = std::ranges::count_if(part.targets, [](int32_t target) { return target >= 0; });
  const int64_t rows = round_up(std::max<int64_t>(counted, 1), multiple);
  if (rows >= part.tokens()) return;
  part.counted_indices.assign(part.tokens(), -1);
  for (int32_t row = 0; row < part.tokens(); ++row) {
    if (part.targets[row] < 0) continue;
    part.counted_indices[row] = static_cast<int32_t>(part.counted_rows.size());
    part.counted_rows.push_back(row);
  }
  std::erase(part.targets, -1);
  part.targets.resize(rows, -1);
  part.counted_rows.resize(rows, -1);
}

}  // namespace

std::vector<MicroBatch> pack_micro_batches(const std::vector<TokenSample>& samples, int size,
                                           const v1::Plan& plan, int cp_rank) {
  const auto is_full = [&](const TokenSample& sample) {
    return std::ssize(sample.inputs) == plan.sequence_length();
  };
  const int64_t capacity = int64_t{size} * plan.sequence_length();
  const bool are_full = std::ranges::all_of(samples, is_full);
  const int64_t multiple = is_on_gpus(plan) ? kGpuRowMultiple : 1;
  std::vector<MicroBatch> parts;
  for (const Sequences& sequences : are_full ? in_order(samples, size) : balanced(samples, size, plan)) {
    MicroBatch& part = parts.emplace_back();
    part.sequence_starts = {0};
    for (const Sequence& sequence : sequences) {
      append(sequence, part);
      part.sequence_starts.push_back(static_cast<int32_t>(part.tokens()));
    }
    if (!are_full)
      fill_up(
          std::min(capacity, round_up(part.tokens(), is_on_gpus(plan) ? multiple * context_ranks(plan) : 1)),
          plan.sequence_length(), part);
    keep_own_tokens(plan, cp_rank, part);
    select_counted_rows(multiple, part);
  }
  return parts;
}

MicroBatch idle_micro_batch(const v1::Plan& plan, int cp_rank) {
  const int length = plan.has_even_sequences() ? plan.sequence_length() : 1;
  const TokenSample blank{.inputs = std::vector<int32_t>(length, 0),
                          .targets = std::vector<int32_t>(length, -1),
                          .lengths = {length}};
  MicroBatch part = pack_micro_batches({blank}, 1, plan, cp_rank).front();
  part.sequence_starts = {0};
  return part;
}

}  // namespace tlcoord
