#pragma once

#include <optional>

#include "common/plan/cost_model.h"
#include "common/plan/planner.h"
#include "proto/forward.h"

namespace tlcoord {

// Why the job's limit, or the hardware that it describes, or `check_memory` leaves no room; else "".
std::string memory_problem(const v1::Job& job, const v1::Plan& plan, const MemoryCheck& check_memory);

// How the ranks of a mesh divide the model's state and the activations.
struct Sharding {
  int zero = 0;
  int zero_group = 0;
  bool sequence_parallel = false;
  v1::Offload offload = v1::OFFLOAD_NONE;
};

// Those that the job leaves open, the lowest ZeRO stage first. All have the job's own ZeRO group and offload.
std::vector<Sharding> shardings_of(const v1::Job& job, const v1::Plan& outline);

// One way to run an outline's step.
struct Sizing {
  Sharding sharding;
  int micro_batch_size = 0;
  v1::MemoryStrategy strategy = v1::MEMORY_STRATEGY_BASIC;
  StepCost cost;
};

// Weighs the ways to run a training step on one outline.
class Sizer {
 public:
  Sizer(const v1::Job& job, const ModelSpec& model, v1::Plan outline);

  // With each memory strategy that the job leaves open, and each micro-batch size from `largest` down.
  std::vector<Sizing> sizings(const Sharding& sharding, int largest);
  // The micro-batch size beyond which matmuls gain no speed.
  int useful_size() const;

  // Two quick lower bounds on the memory of the largest rank. The second is close, and takes longer.
  int64_t state_bytes(const Sizing& sizing);
  int64_t least_bytes(const Sizing& sizing);
  // A plan that is good only for a memory check, whose ranks need `bytes`. It lasts until the next call.
  const v1::Plan& sketch(const Sizing& sizing, int64_t bytes);

  v1::Plan complete(const Sizing& sizing) const;
  // The whole plan, unless it does not fit.
  std::optional<v1::Plan> try_sizing(const Sizing& sizing, const MemoryCheck& check_memory);

 private:
  void apply(const Sizing& sizing, v1::Plan& plan) const;

  const v1::Job& job_;
  const ModelSpec& model_;
  v1::Plan plan_;  // the outline, with the sizing that was weighed last
  v1::Schedule schedule_;
  Rates rates_;
  std::vector<StageBlocks> stages_;
};

// The lowest ZeRO stage that fits. Within it, the largest useful micro-batch with nothing recomputed, if that
// fits; else the quickest way that does.
std::optional<v1::Plan> try_to_size(const v1::Job& job, const v1::Plan& outline,
                                    const MemoryCheck& check_memory);
// The same, but it throws a JobError that gives the least that a rank would need.
v1::Plan size_plan(const v1::Job& job, const v1::Plan& outline, const MemoryCheck& check_memory);

}  // namespace tlcoord
