#pragma once

#include <array>
#include <numeric>

#include "common/plan/rates.h"
#include "common/plan/stage_blocks.h"
#include "proto/forward.h"

namespace tlcoord {

// The seconds of a step, by what they go to.
struct StepCost {
  enum Part {
    kCompute,
    kAttention,  // on GPUs; a CPU's is part of kCompute
    kRecompute,
    kBubble,
    kTpCollectives,
    kCpAllToAlls,
    kEpAllToAlls,
    kTransfers,
    kGradientReduction,
    kWeightGathers,
    kOffload,
    kUpdate,
    kPartCount
  };
  static constexpr std::array kNames = {"compute",
                                        "attention",
                                        "activation recomputation",
                                        "the pipeline bubble",
                                        "TP collectives",
                                        "CP all-to-alls",
                                        "EP all-to-alls",
                                        "transfers between stages",
                                        "gradient reduction",
                                        "ZeRO's weight gathers",
                                        "offload",
                                        "the optimizer step"};

  std::array<double, kPartCount> parts{};

  double seconds() const { return std::accumulate(parts.begin(), parts.end(), 0.0); }
};

// On the hardware that the job describes, else on usual hardware. It never measures, so that one job always
// gets one plan. The plan needs its stages, micro-batches and strategy.
StepCost predict_step(const v1::Job& job, const v1::Plan& plan);
// The same for a caller that has the plan's rates and distinct stages at hand.
StepCost predict_step(const v1::Job& job, const v1::Plan& plan, const Rates& rates,
                      const std::vector<StageBlocks>& stages);

}  // namespace tlcoord
