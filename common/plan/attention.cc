#include "common/plan/attention.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "common/plan/settings.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

HeadCounts attending_heads(const v1::Plan& plan) {
  return heads_on_tp_rank(plan).on_cp_rank(context_ranks(plan));
}

// Enough to fill a GPU, and at least the longest sequence.
int64_t regrouped_tokens(const v1::Plan& plan) {
  constexpr int64_t kAmpleTokens = 8192;
  const int64_t length = plan.sequence_length();
  return std::clamp(kAmpleTokens, length, largest_micro_batch(plan) * length);
}

// One for each sliding window.
std::vector<AttentionProblem> problems_of(const v1::Plan& plan, int64_t length, int64_t sequences) {
  const v1::Architecture& model = plan.architecture();
  std::set<int64_t, std::greater<>> windows;
  for (const v1::LayerType& type : model.layer_types()) windows.insert(type.window());
  const HeadCounts own = attending_heads(plan);
  std::vector<AttentionProblem> problems;
  for (const int64_t window : windows) {
    problems.push_back({.max_sequences = sequences,
                        .length = length,
                        .heads = own.heads,
                        .group = own.group(),
                        .head_dim = model.head_dim(),
                        .window = window,
                        .has_backward = mode_of(plan) == Mode::kTraining,
                        .is_deterministic = !plan.is_nondeterministic()});
  }
  return problems;
}

// Enough for a few queries at a time of one head, with its fp32 sums of dK and dV.
int64_t least_chunked_bytes(const v1::Plan& plan) {
  return 16 * round_up(plan.sequence_length(), 128) * (plan.architecture().head_dim() + 8);
}

// Enough to batch the matmuls of a whole micro-batch, up to 1 GiB.
int64_t ample_chunked_bytes(const v1::Plan& plan) {
  constexpr int64_t kMostBytes = 1 << 30;
  const int64_t length = round_up(plan.sequence_length(), 128);
  const int64_t heads = attending_heads(plan).heads;
  const int64_t for_a_sequence = heads * length * (2 * length + 8 * plan.architecture().head_dim());
  return std::min(kMostBytes, std::min(kMostBytes, for_a_sequence) * largest_micro_batch(plan));
}

}  // namespace

std::string why_chunked(const v1::Plan& plan) {
  if (!is_on_gpus(plan) || mode_of(plan) == Mode::kDecoding) return "";
  if (working_dtype(plan) != DType::kBFloat16) return "cuDNN's fused attention has no fp32 form";
  if (plan.sequence_length() == 1) return "cuDNN needs sequences of more than one token";
  const int head_dim = plan.architecture().head_dim();
  // Only Hopper has a backward pass past 128.
  const int most = mode_of(plan) != Mode::kTraining || plan.compute_capability() / 10 == 9 ? 256 : 128;
  if (head_dim % 8 == 0 && head_dim <= most) return "";
  return fmt::format("the head dimension is {}, and on this GPU cuDNN needs a multiple of 8 up to {}",
                     head_dim, most);
}

bool uses_cudnn(const v1::Plan& plan) {
  return is_on_gpus(plan) && mode_of(plan) != Mode::kDecoding && why_chunked(plan).empty();
}

std::vector<AttentionProblem> attention_problems(const v1::Plan& plan) {
  if (plan.has_even_sequences()) return problems_of(plan, plan.sequence_length(), largest_micro_batch(plan));
  std::vector<AttentionProblem> problems;
  const std::vector<int64_t> lengths = padded_lengths(plan.sequence_length());
  for (const int64_t length : std::vector(lengths.rbegin(), lengths.rend())) {
    const int64_t sequences = std::min(kMostRegroupedSequences, regrouped_tokens(plan) / length);
    std::ranges::copy(problems_of(plan, length, sequences), std::back_inserter(problems));
  }
  return problems;
}

int64_t regrouping_bytes(const v1::Plan& plan) {
  if (plan.has_even_sequences()) return 0;
  const v1::Architecture& model = plan.architecture();
  const RegroupedRow row{.heads = attending_heads(plan).heads,
                         .kv_heads = attending_heads(plan).kv_heads,
                         .head_dim = model.head_dim(),
                         .element_bytes = size_of(working_dtype(plan)),
                         .has_gradients = mode_of(plan) == Mode::kTraining};
  return kRegroupingSlackBytes + regrouped_tokens(plan) * row.bytes();
}

// The workspace for the longest sequences also serves shorter ones. It always covers chunked attention too,
// in case the node's cuDNN refuses a shape.
int64_t attention_scratch_bytes(const v1::Plan& plan) {
  int64_t bytes = least_chunked_bytes(plan);
  if (!uses_cudnn(plan)) return std::max(bytes, ample_chunked_bytes(plan));
  for (const AttentionProblem& problem : problems_of(plan, plan.sequence_length(), largest_micro_batch(plan)))
    bytes = std::max(bytes, (problem.has_backward ? plan_backward(problem) : tile_forward(problem)).bytes());
  return bytes;
}

}  // namespace tlcoord
