#pragma once

#include <array>
#include <vector>

#include "common/base/dtype.h"
#include "common/plan/program.h"

namespace tlcoord {

// A dense matrix at a fixed place in the activation arena.
struct Region {
  int64_t offset_bytes = 0;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  bool is_in_slot = false;  // else all micro-batches use it in turn
};

// Shapes below: T tokens in a micro-batch, W the model's width, and, on this rank, A the attention
// width, K that of the keys, H heads, F the MLP width and V the padded vocabulary. The head takes C tokens at
// a time. A region that the model or the task has no use for is empty.

// Of an RMSNorm over each head's queries, or keys.
struct HeadNormRegions {
  Region input;  // [T, A] or [T, K]
  Region stats;  // [T, 2 × its heads]
};

// What a layer's backward pass needs from its forward pass.
struct LayerRegions {
  Region attention_normed;      // [T, W]
  Region attention_norm_stats;  // [T, 2]
  Region qkv;                   // [T, A + 2K] as attention reads them
  std::array<HeadNormRegions, 2> head_norms;
  Region attended;        // [T, A]
  Region log_sum_exp;     // [T, H]
  Region middle;          // [T, W] the residual stream between attention and MLP
  Region mlp_normed;      // [T, W]
  Region mlp_norm_stats;  // [T, 2]
  Region up;              // [T, F], or [T, 2F] with a gate
  Region activated;       // [T, F]
};

// One micro-batch in flight through one chunk. These are slot 0's; slot n's lie n × `slot_bytes` further on.
// What the memory strategy does not keep lies outside the slots, and all layers use the same regions for it.
struct SlotRegions {
  Region tokens;                 // [T, 1]
  Region targets;                // [T, 1]
  std::vector<Region> residual;  // [T, W] before each layer, and after the last
  std::vector<LayerRegions> layers;
};

// The sums that all ranks agree on at the end of a step, as indices into `ScratchRegions::totals`.
enum Total {
  kLossSum,
  kCountedTokens,
  kGradientSquares,
  kVotesToStop,
  kVotesToSave,
  kVotesStillWriting,
  kVotesAgainstSnapshot,
  kTotalCount
};

// Shared by all layers and slots.
struct ScratchRegions {
  Region d_residual;               // [T, W]
  Region d_normed;                 // [T, W]
  Region d_qkv;                    // [T, A + 2K]
  Region d_attended;               // [T, A]
  Region d_up;                     // as `up`
  Region d_activated;              // [T, F] with a gate
  std::array<Region, 2> heads;     // [T, A] around a head norm
  Region angles;                   // [sequence length, head width] the cosines, then the sines
  Region final_normed;             // [T, W]
  Region final_norm_stats;         // [T, 2]
  Region logits;                   // [C, V]
  Region logit_stats;              // [tp × C, 3]
  Region kernels;                  // bytes, on a GPU
  Region totals;                   // [1, kTotalCount]
  std::vector<Region> boundaries;  // [T, W]
};

// A sequence's room in the cache is a multiple of this many tokens.
inline constexpr int64_t kCacheBlock = 16;

// A pass has up to B sequences, and picks a token for each.
struct GenerationRegions {
  Region sequences;            // [T, 1] a token's place in the cache
  Region positions;            // [T, 1]
  Region last_rows;            // [B, 1] of the tokens that a pick follows
  Region keys;                 // [B, 8] bytes that seed each pick
  Region picks;                // [world size, B]
  std::vector<Region> caches;  // [all sequences × their room, 2K] for each layer
};

// The engine allocates exactly this, and the plan reports its size.
struct ActivationLayout {
  ScratchRegions scratch;
  GenerationRegions generation;
  SlotRegions slot;
  int slots = 0;
  int64_t slot_bytes = 0;
  int64_t bytes = 0;
  int64_t spilled_bytes = 0;  // off the device: each slot's `residual`, one after the other
};

// It takes only the numbers of slots and buffers from the program.
ActivationLayout lay_out_activations(const v1::Plan& plan, int stage, const Program& program);

}  // namespace tlcoord
