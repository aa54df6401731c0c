#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "common/plan/buckets.h"
#include "common/plan/schedule.h"

namespace tlcoord {

inline constexpr int kNoBuffer = -1;

// From ZeRO-2 on, a rank holds a whole block's gradients, and under ZeRO-3 its weights, only while that block
// runs. They then lie at these offsets in two buffers.
struct BlockPlace {
  int64_t block = 0;
  std::optional<int64_t> weights_at;    // bytes
  std::optional<int64_t> gradients_at;  // elements
};

// Runs a pass. Its activations live in `slot`; what crosses between stages lives in boundary buffers.
struct Compute {
  Pass pass;
  int slot = 0;
  int input = kNoBuffer;
  int output = kNoBuffer;
  // A pass can be cut between any two blocks, so that other instructions run in between.
  std::optional<Range> blocks;  // unset: all of the chunk's
  bool is_continued = false;    // a later Compute runs more of this pass
  // With full activation checkpointing, a backward pass can also be cut between recomputing a block and using
  // that.
  enum class Part { kWhole, kRecomputation, kAfterRecomputation };
  Part part = Part::kWhole;
  std::optional<BlockPlace> place;  // of its one block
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

// Moves a block's state between the shards of a ZeRO group and the place where the block uses it.
struct ShardMove {
  enum Kind {
    kGather,         // starts the all-gather of the weights
    kReduceScatter,  // starts to reduce the gradients
    kAwait,          // waits for all that have started
    kAccumulate,     // adds this rank's part of the reduced gradients to its shard, and zeroes their place
  };
  Kind kind = kAwait;
  int64_t block = 0;
  int64_t at = 0;  // as in BlockPlace

  bool is_collective() const { return kind == kGather || kind == kReduceScatter; }
  bool operator==(const ShardMove&) const = default;
};

using Instruction = std::variant<Compute, Exchange, Reduce, ShardMove>;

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
// Every ShardMove stays, since the other replicas may have more micro-batches.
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
// The programs are by stage, for one replica after another. The replicas meet in each collective ShardMove.
Playback verify(const std::vector<Program>& programs, int replicas = 1);

// Of a step with an even share of the batch.
Playback play_step(const v1::Plan& plan, std::vector<Program> programs);

}  // namespace tlcoord
