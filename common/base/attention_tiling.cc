#include "common/base/attention_tiling.h"

#include <bit>

namespace tlcoord {
namespace {

constexpr int64_t kCudnnTile = 128;  // cuDNN pads lengths to this
// Smaller blocks let a call take more heads, which fills the GPU as well. Larger ones need fewer sums.
constexpr int64_t kLargestDeterministicBlock = 4096;
constexpr int64_t kMostTokensInCall = 16384;  // enough to fill a GPU
constexpr int64_t kPlannedBytes = int64_t{1} << 30;
constexpr int64_t kFixedBytes = 64 << 10;  // cuDNN's counters, and alignment

// An upper bound for sm_80 to sm_120, which tests/cudnn checks against the library.
int64_t workspace_bytes_per_head(const AttentionProblem& problem, int64_t queries, int64_t keys) {
  queries = round_up(queries, kCudnnTile);
  keys = round_up(keys, kCudnnTile);
  const int64_t score_gradients = problem.is_deterministic ? 2 * queries * keys : 0;
  const int64_t fp32_gradients = 3 * kFloatBytes * keys * round_up(problem.head_dim, 64);
  const int64_t row_statistics = 4 * kFloatBytes * queries;
  return score_gradients + fp32_gradients + row_statistics;
}

int64_t key_and_value_sums_bytes(const AttentionProblem& problem) {
  return 2 * kFloatBytes * problem.length * problem.head_dim;
}

AttentionTiling measure(const AttentionProblem& problem, int64_t sequences, int64_t heads, int64_t block) {
  const int64_t queries = std::max(block, query_blocks(problem.length, block).back().size());
  const bool has_window = problem.window > 0 && problem.window < problem.length;
  const int64_t keys = has_window ? std::min(problem.length, queries + problem.window) : queries;
  AttentionTiling tiling{sequences, heads, block};
  tiling.workspace_bytes = kFixedBytes + sequences * heads * workspace_bytes_per_head(problem, queries, keys);
  if (block < problem.length) {
    tiling.sums_bytes = kFixedBytes + heads / problem.group * key_and_value_sums_bytes(problem) +
                        heads * queries * (problem.head_dim + 1) * kFloatBytes;
  }
  return tiling;
}

// The most even block of at most `most` queries.
int64_t block_within(int64_t length, int64_t most) {
  const int64_t block = round_up(even_part(length, most), kCudnnTile);
  return length < block + kCudnnTile ? length : block;
}

}  // namespace

AttentionTiling tile_forward(const AttentionProblem& problem) {
  return {.sequences = even_part(problem.max_sequences, kMostTokensInCall / problem.length),
          .heads = problem.heads,
          .block = problem.length,
          .workspace_bytes = kFixedBytes};
}

AttentionTiling tile_backward(const AttentionProblem& problem, int64_t scratch_bytes) {
  int64_t most = problem.is_deterministic ? kLargestDeterministicBlock : problem.length;
  const auto with_heads = [&](int64_t heads) {
    return measure(problem, 1, heads, block_within(problem.length, most));
  };
  while (most > kCudnnTile && with_heads(problem.group).bytes() > scratch_bytes) most = ceil_div(most, 2);

  // A divisor, so that all calls have one shape.
  int64_t heads = problem.heads;
  while (heads > problem.group && (problem.heads % heads != 0 || with_heads(heads).bytes() > scratch_bytes))
    heads -= problem.group;
  const AttentionTiling one_sequence = with_heads(heads);
  if (heads < problem.heads || one_sequence.block < problem.length) return one_sequence;

  const int64_t sequences =
      std::min(scratch_bytes / one_sequence.bytes(), kMostTokensInCall / problem.length);
  return measure(problem, even_part(problem.max_sequences, sequences), heads, problem.length);
}

AttentionTiling plan_backward(const AttentionProblem& problem) {
  return tile_backward(problem, kPlannedBytes + key_and_value_sums_bytes(problem));
}

std::vector<int64_t> padded_lengths(int64_t longest) {
  constexpr int64_t kShortest = 64;
  std::vector<int64_t> lengths;
  for (int64_t length = kShortest; length < longest;
       length += std::max<int64_t>(kShortest, std::bit_floor<uint64_t>(length) / 2))
    lengths.push_back(length);
  lengths.push_back(longest);
  return lengths;
}

// A very short last block joins the one before it: cuDNN refuses a tile of one token.
std::vector<Range> query_blocks(int64_t length, int64_t block) {
  std::vector<Range> blocks;
  for (int64_t begin = 0; begin < length; begin = blocks.back().end)
    blocks.push_back({begin, length - begin < block + kCudnnTile ? length : begin + block});
  return blocks;
}

std::vector<AttentionTile> tiles_of(Range queries, int64_t block, int64_t window) {
  if (window > 0 && queries.end > window)
    return {{queries, {std::max<int64_t>(0, queries.begin - window), queries.end}, true, window}};
  std::vector<AttentionTile> tiles;
  for (int64_t begin = 0; begin < queries.begin; begin += block)
    tiles.push_back({.queries = queries, .keys = {begin, begin + block}});
  tiles.push_back({.queries = queries, .keys = queries, .is_causal = true});
  return tiles;
}

}  // namespace tlcoord
