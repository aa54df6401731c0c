#include "worker/engine/checkpoint/run.h"

#include "common/plan/mesh.h"
#include "common/plan/settings.h"

namespace tlcoord {

Manifest Run::manifest(int64_t step) const {
  return {.step = step,
          .generation = generation.number(),
          .identity = record.identity,
          .settings = record.settings,
          .loss_trend = loss_trend,
          .milestone = milestone,
          .mesh = Mesh::of(plan).sizes,
          .micro_batch_size = plan.micro_batch_size(),
          .precision = precision_name(plan),
          .residuals = residuals_fingerprint(plan)};
}

}  // namespace tlcoord
