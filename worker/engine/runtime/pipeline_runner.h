#pragma once

#include <functional>

#include "common/plan/program.h"
#include "worker/engine/optim/shard_mover.h"
#include "worker/engine/runtime/batch_partition.h"
#include "worker/engine/runtime/groups.h"
#include "worker/engine/runtime/micro_batches.h"
#include "worker/engine/runtime/routing_stats.h"
#include "worker/engine/runtime/stage_model.h"

namespace tlcoord {

// Decisions that one rank may call for and that all must take at the same step.
struct Votes {
  bool stop = false;
  bool save = false;
  bool still_writing = false;  // its part of a checkpoint
  bool no_snapshot = false;
};

// The same on every rank.
struct StepResult {
  double loss_sum = 0;
  double tokens = 0;
  double gradient_norm = 0;
  Votes votes;
  double aux_loss_sum = 0;                // over sequences and sparse layers
  std::optional<RoutingStats> routing{};  // of a training step with experts

  double loss() const { return loss_sum / std::max(1.0, tokens); }
  void add_loss_of(const StepResult& other) {
    loss_sum += other.loss_sum;
    tokens += other.tokens;
  }
};

// One replica's part of a global batch, read and packed.
struct Batch {
  Mode mode = Mode::kTraining;
  std::vector<MicroBatch> parts;
  int64_t global_tokens = 0;  // over all replicas, whether they count or not
  // The most parts that any replica has, if that is known without asking them.
  std::optional<int> most_parts;
  // This replica's.
  int64_t sequences = 0;
  int64_t counted_tokens = 0;
};

// What the replicas agree on before they run their parts of a batch.
struct BatchAgreement {
  // Replicas that share collectives within their passes take part in those of this many micro-batches.
  int most_parts = 0;
  // Of the global batch. Only the auxiliary loss needs them, and otherwise they are 0.
  int64_t sequences = 0;
  int64_t counted_tokens = 0;
};

// Runs micro-batches of samples through this rank's pipeline stage, by interpreting the stage's Program.
class PipelineRunner {
 public:
  PipelineRunner(const v1::Plan& plan, Device& device, Groups& groups, const Parameters& parameters);

  // Compiles the kernels for every shape that a batch can have. Call it once, before the first.
  void prepare_kernels();

  // Reads this replica's part of the global batch that begins at sample `first`.
  Batch read_batch(Mode mode, const SampleSource& source, int64_t first,
                   const BatchPartition& partition) const;
  // The same for some samples to score, which the replicas share evenly.
  Batch read_for_scoring(const SampleSource& source, Range samples) const;

  // Collective. The loss of a batch that was read for scoring.
  StepResult evaluate(const Batch& batch, Votes votes);

  // The rest is what a training step is made of.

  // Collective.
  BatchAgreement agree_on(const Batch& batch);
  // It has any ShardMoves, but no Reduce instructions yet.
  Program program_for(const Batch& batch, const BatchAgreement& agreement) const;
  std::vector<Range> blocks_of_chunks() const;
  // Zeroes the totals, and runs the instructions. `reduce` gets each Reduce.
  void run(const Program& program, const Batch& batch, const BatchAgreement& agreement,
           const std::function<void(const Bucket&)>& reduce);
  Tensor total(Total which) const { return model_.workspace().totals(which); }
  // This rank's counts for RoutingStats. Empty without experts.
  Tensor expert_loads() const { return model_.workspace().at(model_.layout().expert_loads); }
  // As in RoutingInputs, for the last batch.
  double extra_work() const { return extra_work_; }
  // Collective: the one all-reduce that ends a step.
  void sum_totals(Votes votes);
  // Waits for the device.
  StepResult read_totals();

 private:
  void compute(const Compute& instruction, const Batch& batch);
  void exchange(const Exchange& instruction, const Batch& batch);
  void move_shards(const ShardMove& move);
  const MicroBatch& part_at(const Batch& batch, int index) const;
  Tensor boundary(int buffer, const MicroBatch& part) const;
  Frame frame_for(Mode mode, int slot, const MicroBatch& part);
  void upload_samples(const MicroBatch& part, const TokenBatch& batch);

  const v1::Plan& plan_;
  Device& device_;
  Groups& groups_;
  Program longest_program_;
  StageModel model_;
  const ShardBuffers& shard_buffers_;
  ShardMover mover_;
  MicroBatch idle_;
  float aux_factor_ = 0;
  double extra_work_ = 0;
};

}  // namespace tlcoord
