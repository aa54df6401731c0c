#pragma once

#include <vector>

#include "common/plan/stages.h"

namespace tlcoord {

// The sums that all ranks agree on at the end of a step, as indices into `ActivationLayout::totals`.
enum Total {
  kLossSum,
  kCountedTokens,
  kGradientSquares,
  kAuxLossSum,  // over sequences and sparse layers
  kVotesToStop,
  kVotesToSave,
  kVotesStillWriting,
  kVotesAgainstSnapshot,
  kTotalCount
};

// The buffers of one model chunk.
struct ChunkBuffers {
  Range blocks;
  std::vector<BlockBuffers> of_blocks;
  // The hidden states before each block, and after the last. There are none before the embedding or after the
  // head.
  std::vector<Buffer> hidden;
};

// A decoding pass has up to B sequences, and samples a token for each.
struct DecodingBuffers {
  Buffer sequences;  // [tokens, 1] each token's sequence in the KV cache
  Buffer last_rows;  // [B, 1] the tokens whose successors are sampled
  Buffer seeds;      // [B, 8] bytes
  Buffer sampled;    // [world size, B]
};

// As in common/model/head_partition.h.
struct HeadTableBuffers {
  Buffer deal_qkv;
  Buffer collect_qkv;
  Buffer deal_queries;
};

// Where a stage's activations lie. The engine allocates exactly this, and the plan reports its size.
struct ActivationLayout {
  // One int32 for each token of a micro-batch.
  Buffer tokens;
  Buffer targets;
  Buffer positions;
  Buffer counted_rows;
  Buffer counted_indices;
  Buffer sequence_starts;  // for the auxiliary loss; see TokenBatch
  std::vector<ChunkBuffers> chunks;
  Buffer d_hidden;                   // the gradient of the hidden states
  std::array<Buffer, 2> all_tokens;  // sequence parallelism: hidden states with every TP rank's rows
  HeadTableBuffers head_tables;      // context parallelism
  Buffer low_rank;                   // LoRA's A·x within one linear layer
  Buffer d_low_rank;
  std::vector<Buffer> cos_sin_caches;  // as ModelSpec::ropes
  std::vector<Buffer> boundaries;      // hidden states on their way between stages
  DecodingBuffers decoding;
  Buffer kernel_workspace;  // bytes, on a GPU
  Buffer regrouping;        // bytes, on a GPU, for the attention of packed sequences
  Buffer totals;            // [1, kTotalCount]
  Buffer expert_loads;      // [sparse layers, experts] the tokens of a training step

  Checkpointing checkpointing = Checkpointing::kNone;
  int slots = 0;
  int64_t shared_bytes = 0;  // the slots follow
  int64_t slot_bytes = 0;
  int64_t bytes = 0;
  // Activation offload keeps, for each slot, the input of each layer and of the head.
  int64_t offloaded_inputs_per_slot = 0;
  int64_t offloaded_input_bytes = 0;
  int64_t offloaded_bytes = 0;
};

// What a stage's program holds at once.
struct InFlight {
  int slots = 0;
  int boundary_buffers = 0;
};

ActivationLayout lay_out_activations(const v1::Plan& plan, const ModelSpec& model, int stage,
                                     InFlight in_flight);

// The same layout's `bytes`, quickly: it takes all layers of a chunk to be like the first.
int64_t estimate_activation_bytes(const v1::Plan& plan, const ModelSpec& model, int stage,
                                  InFlight in_flight);

}  // namespace tlcoord
