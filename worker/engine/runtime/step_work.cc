#include "worker/engine/runtime/step_work.h"

#include "common/plan/settings.h"
#include "common/plan/zero.h"

namespace tlcoord {

StepWork::StepWork(const v1::Plan& plan, const std::vector<Range>& blocks_of_chunks)
    : model_(plan.architecture()), cp_(context_ranks(plan)), overhead_tokens_(is_on_gpus(plan) ? 2048 : 128) {
  const Range head{model_.all_blocks().end - 1, model_.all_blocks().end};
  for (const Range blocks : blocks_of_chunks) {
    bodies_.push_back({blocks.begin, std::min(blocks.end, head.begin)});
    if (blocks.end == head.end) head_per_token_ = model_.cost_of(head, 1).multiply_adds();
  }
}

double StepWork::of(const Batch& batch) const {
  double work = nominal(0);
  for (const MicroBatch& part : batch.parts) {
    for (const int32_t length : part.lengths) work += length * body_per_token(length);
    work += head_per_token_ * cp_ * static_cast<double>(part.targets.size());
  }
  return work;
}

double StepWork::body_per_token(int64_t sequence_length) const {
  double work = 1;  // even a chunk without layers has some
  for (const Range blocks : bodies_) work += model_.cost_of(blocks, sequence_length).multiply_adds();
  return work;
}

}  // namespace tlcoord
