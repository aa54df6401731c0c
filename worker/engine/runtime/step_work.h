#pragma once

#include <vector>

#include "common/model/model_spec.h"
#include "worker/engine/runtime/pipeline_runner.h"

namespace tlcoord {

// Estimates the work of a rank's step, in multiply-adds, so that the times of steps and of replicas can be
// compared even if their samples differ in length.
class StepWork {
 public:
  StepWork(const v1::Plan& plan, const std::vector<Range>& blocks_of_chunks);

  double of(const Batch& batch) const;
  // Of so many tokens, in a measure that all replicas share: every token counts, and attention is left out.
  double nominal(double tokens) const {
    return (body_per_token(1) + head_per_token_) * (tokens + overhead_tokens_);
  }

 private:
  double body_per_token(int64_t sequence_length) const;

  ModelSpec model_;
  std::vector<Range> bodies_;  // the chunks' blocks, without the head
  double head_per_token_ = 0;
  int cp_;  // the work counts all of a replica's tokens, and a micro-batch has only this CP rank's targets
  double overhead_tokens_;  // what the update and the passes over the weights are worth
};

}  // namespace tlcoord
