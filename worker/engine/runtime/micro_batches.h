#pragma once

#include <vector>

#include "common/data/samples.h"
#include "proto/forward.h"

namespace tlcoord {

// Sequences end to end, on the host. `lengths` has all of them, and the rest only this CP rank's run of their
// tokens.
struct MicroBatch {
  std::vector<int32_t> inputs;
  std::vector<int32_t> positions;
  std::vector<int32_t> lengths;
  // The row at which each of the samples' sequences begins, and then where the padding does. Those of other
  // CP ranks are moved to the nearer end.
  std::vector<int32_t> sequence_starts;
  // As in CountedRows. Both are empty if every token counts.
  std::vector<int32_t> counted_rows;
  std::vector<int32_t> counted_indices;
  std::vector<int32_t> targets;  // of the counted rows

  int64_t tokens() const { return std::ssize(inputs); }
};

// Packs the samples' sequences into micro-batches of about equal size. Each has at most as many tokens as
// `size` sequences of the plan's length. A pipeline gets enough of them to keep its stages busy, and a single
// stage as few as hold the samples.
std::vector<MicroBatch> pack_micro_batches(const std::vector<TokenSample>& samples, int size,
                                           const v1::Plan& plan, int cp_rank = 0);

// A micro-batch that adds nothing to any loss or gradient.
MicroBatch idle_micro_batch(const v1::Plan& plan, int cp_rank);

}  // namespace tlcoord
