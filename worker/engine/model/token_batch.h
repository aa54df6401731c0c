#pragma once

#include <optional>
#include <span>

#include "common/model/mode.h"
#include "worker/engine/device/sampling.h"
#include "worker/engine/device/tensor.h"

namespace tlcoord {

// What a decoding pass has beside its tokens.
struct DecodingInputs {
  int64_t cached_sequences = 0;  // the KV cache's capacity
  Tensor sequences;              // [size, 1] each token's sequence in the cache
  // One row for each token to be sampled. There may be none.
  Tensor last_rows;  // the row of the token before it
  Tensor seeds;
  Tensor sampled;  // the result
  Sampling sampling;
};

// The tokens that have a loss, for which alone the head computes logits. An index of -1 stands for a row of
// zeros.
struct CountedRows {
  Tensor rows;     // [counted, 1] each one's row in the micro-batch
  Tensor indices;  // [size, 1] each row's index among the counted ones
};

// What training a mixture of experts needs beside the tokens.
struct RoutingInputs {
  Tensor sequence_starts;  // as in AuxLoss. It has only one row if the micro-batch is all padding
  float aux_factor = 0;    // of the gradient of one sequence's auxiliary loss in one layer
  Tensor aux_loss_sum;     // one float64, to which those losses are added
  // Gains the multiply-adds that this rank's experts do beyond those of its own tokens. They may be negative.
  double* extra_work = nullptr;
};

// One micro-batch, or one CP rank's part of it, as the model sees it: a flat run of tokens. Its tensors are
// int32 [size, 1] on the device.
struct TokenBatch {
  Mode mode = Mode::kTraining;
  int64_t size = 0;
  Tensor tokens;     // read by the embedding
  Tensor positions;  // of each token within its sequence

  // When training or scoring.
  int64_t sequence_length = 0;  // of every sequence, or if they are packed the most that one may have
  int64_t sequence_tokens = 0;  // of all CP ranks, without the padding that makes the parts equal
  std::span<const int32_t> packed_lengths;  // on the host; empty unless they are
  std::optional<CountedRows> counted;       // unless every token counts
  Tensor targets;                           // read by the head: one for each counted row
  Tensor loss_and_count;  // two float64, to which the head adds the summed loss and the counted tokens

  std::optional<RoutingInputs> routing;

  std::optional<DecodingInputs> decoding;  // when decoding
};

}  // namespace tlcoord
