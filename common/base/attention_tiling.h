#pragma once

// How fused attention is cut into cuDNN calls, and the memory that those take. The planner and the GPU both
// use this file, so the planned workspace is the one that runs.
//
// cuDNN's forward pass needs no workspace at any length. Its deterministic backward pass stores the gradient
// of every score, which is 32 GiB a head at 128k tokens. So the backward pass runs on tiles: a block of
// queries against a block of keys. Given the whole row's output and log-sum-exp from the forward pass, a tile
// yields its exact term of dQ, dK and dV, and the terms are summed in fp32 in a fixed order.

#include <vector>

#include "common/base/arithmetic.h"

namespace tlcoord {

// Causal attention over sequences of one length, on one rank.
struct AttentionProblem {
  int64_t max_sequences = 1;  // in a micro-batch
  int64_t length = 0;
  int64_t heads = 0;
  int64_t group = 1;  // query heads for each KV head
  int64_t head_dim = 0;
  int64_t window = 0;  // the tokens that a query sees, with its own; 0: all earlier ones
  bool has_backward = true;
  bool is_deterministic = true;
};

struct AttentionTile {
  Range queries;
  Range keys;
  bool is_causal = false;  // the last query is at the last key's position. Otherwise nothing is masked
  int64_t window = 0;      // 0 unless it masks something in this tile
};

// What one call covers.
struct AttentionTiling {
  int64_t sequences = 1;
  int64_t heads = 0;            // whole GQA groups
  int64_t block = 0;            // queries, and keys; the length if the sequence is one tile
  int64_t workspace_bytes = 0;  // the most that cuDNN may ask for
  int64_t sums_bytes = 0;       // for the fp32 sums of tiles, and a block's log-sum-exp

  int64_t bytes() const { return workspace_bytes + sums_bytes; }
};

AttentionTiling tile_forward(const AttentionProblem& problem);
// The largest calls that fit in `scratch_bytes`, or if none do, the smallest there are.
AttentionTiling tile_backward(const AttentionProblem& problem, int64_t scratch_bytes);
// With the scratch memory that a plan grants: 1 GiB, and the sums of one GQA group.
AttentionTiling plan_backward(const AttentionProblem& problem);

std::vector<Range> query_blocks(int64_t length, int64_t block);
// Together the tiles cover each key that `queries` see exactly once. In each tile, every query sees at least
// one key.
std::vector<AttentionTile> tiles_of(Range queries, int64_t block, int64_t window);

// A GPU's attention takes sequences of one length. So packed sequences are regrouped: those of similar length
// are copied aside, padded with zeros to one of these lengths, and their results are copied back. 64, 128,
// 192, 256, 384, 512, 768, ..., longest
std::vector<int64_t> padded_lengths(int64_t longest);

inline constexpr int64_t kMostRegroupedSequences = 128;  // at once
inline constexpr int64_t kRegroupingSlackBytes = 2048;   // for alignment

// What regrouping copies for each token.
struct RegroupedRow {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t element_bytes = 0;
  bool has_gradients = false;

  // Q, K, V and the output, their gradients, and the log-sum-exp.
  int64_t bytes() const {
    return (has_gradients ? 2 : 1) * 2 * (heads + kv_heads) * head_dim * element_bytes +
           heads * int64_t{sizeof(float)};
  }
};

}  // namespace tlcoord
