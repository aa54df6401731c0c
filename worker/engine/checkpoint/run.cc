#include "worker/engine/checkpoint/run.h"

#include "common/plan/precision.h"

namespace tlcoord {

Manifest Run::manifest(int64_t step) const {
  return {.step = step,
          .generation = generation.number(),
          .identity = identity,
          .mesh = Mesh::of(plan),
          .micro_batch_size = plan.micro_batch_size(),
          .precision = precision_name(plan)};
}

}  // namespace tlcoord
