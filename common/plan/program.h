#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "common/plan/buckets.h"
#include "common/plan/schedule.h"

namespace tlcoord {

inline constexpr int kNoBuffer = -1;

// Runs a pass. Its activations live in `slot`; what crosses between stages lives in boundary buffers.
struct Compute {
  Pass pass;
  int slot = 0;
  int input = kNoBuffer;
  int output = kNoBuffer;
  // A pass can be cut between any two blocks, so that other instructions run in between.
  std::optional<Range> blocks;  // unset: all of the chunk's
  bool is_continued = false;    // a later Compute runs more of this pass
};

// The result of `pass`, as its sender knows it, on its way to a neighbouring stage.
struct Transfer {
  bool is_send = false;
  int peer = 0;
  Pass pass;
  int buffer = kNoBuffer;
};

// Transfers that start together. The stage waits for all of them.
struct Exchange {
  std::vector<Transfer> transfers;
};

// Starts to reduce a bucket of gradients over the replicas, without waiting.
struct Reduce {
  Bucket bucket;
};

using Instruction = std::variant<Compute, Exchange, Reduce>;

// What one stage does in a step.
struct Program {
  std::vector<Instruction> instructions;
  int slots = 0;
  int boundary_buffers = 0;
};

// Adds transfers, slots and buffers to each stage's passes.
std::vector<Program> lower(const PassOrder& order);

// Of the plan's task, for the most micro-batches that a replica may get. Generation needs only their buffers.
std::vector<Program> programs_of(const v1::Plan& plan);

// The program without its later micro-batches, and if `only_forward` without its other passes. All stages
// leave out the same transfers, so it cannot deadlock if the whole does not, and it needs no more memory.
Program part_of(Program program, int micro_batches, bool only_forward = false);

// For any number of micro-batches: `program`, which has `per_round` of them, as often as it takes.
Program in_rounds(const Program& program, int per_round, int micro_batches, bool only_forward);

// Adds a Reduce for each bucket: if `overlap`, within the pass that completes it, else at the end.
void add_reductions(Program& program, const std::vector<Bucket>& buckets,
                    const std::vector<Range>& blocks_of_chunks, bool overlap);

// When each stage runs each pass, if transfers take no time.
struct Playback {
  struct Run {
    Pass pass;
    int64_t start = 0;
  };

  std::vector<std::vector<Run>> stages;
  int64_t end = 0;

  double bubble_fraction() const;  // the pipeline bubble: the share of time that a stage idles
};

// Plays the programs with sends that block and no tags, and throws on a deadlock or a mismatched transfer.
Playback verify(const std::vector<Program>& programs);

// Of a step with an even share of the batch.
Playback play_step(const v1::Plan& plan, std::vector<Program> programs);

}  // namespace tlcoord
