#pragma once

#include <map>

#include "proto/rank.proto.h"
#include "worker/engine/optim/gradient_sync.h"
#include "worker/engine/runtime/pipeline_runner.h"

namespace tlcoord {

// How the rest of a rank takes part in a step.
struct StepHooks {
  // Waits until no checkpoint or snapshot is being copied. Called before the residuals change, and before the
  // weights and moments do.
  std::function<void()> await_copies = [] {};
  // No rank changes its weights or moments until this has returned on all.
  std::function<Votes()> vote = [] { return Votes(); };
  // Until this is called, a failure leaves the weights and moments as they were after the step before.
  std::function<void()> before_update = [] {};
};

// This rank's part of an optimizer step: the pipeline's passes, gradient reduction, and the update.
class StepRunner {
 public:
  StepRunner(const v1::Job& job, const v1::Plan& plan, Device& device, Groups& groups, ModelState& state);

  PipelineRunner& pipeline() { return pipeline_; }

  // This replica's part of the samples of `step`, which counts from 1.
  Batch read_batch(const SampleSource& samples, int64_t step, const BatchPartition& partition) const;
  // Collective.
  StepResult train(const Batch& batch, int64_t step, const StepHooks& hooks = {});

  const v1::Counters& counters() const { return counters_; }

 private:
  // What the rank has spent so far, by the clocks of its device and its groups.
  struct Meters {
    Time time;
    Traffic traffic;
    double blocked_seconds;
    double seconds_between_stages;
  };

  const Program& program_for(const Batch& batch, const BatchAgreement& agreement);
  RoutingStats read_routing(const StepResult& result, const BatchAgreement& agreement) const;
  void reduce(const Bucket& bucket, const StepHooks& hooks);
  void finish_gradients();
  void confirm_collectives();
  void update(int64_t step);
  Meters read_meters() const;
  void count_step_since(const Meters& before);

  const v1::Job& job_;
  const v1::Plan& plan_;
  Device& device_;
  Groups& groups_;
  ModelState& state_;
  PipelineRunner pipeline_;
  GradientSync sync_;
  std::map<std::pair<size_t, int>, Program>
      programs_;  // by this replica's micro-batches, and the most of any
  v1::Counters counters_;
};

}  // namespace tlcoord
