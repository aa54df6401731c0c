#include "worker/engine/train/dynamic_batching.h"

#include <fmt/format.h>

#include "common/base/log.h"

namespace tlcoord {
namespace {

struct Measure {
  double compute_seconds;
  double tokens_per_second;
};

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

}  // namespace

void DynamicBatching::observe(double compute_seconds, double tokens_per_second) {
  if (!settings_.enabled()) return;
  compute_seconds_.push_back(compute_seconds);
  rates_.push_back(tokens_per_second);
  if (std::ssize(rates_) < settings_.every()) return;

  const std::vector<Measure> ranks =
      groups_.gather(Measure{median(std::exchange(compute_seconds_, {})), median(std::exchange(rates_, {}))});
  std::vector<double> replicas(mesh_.dp, 1e-9);
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    double& slowest = replicas[mesh_.coordinate_of(rank).dp];
    slowest = std::max(slowest, ranks[rank].compute_seconds);
  }
  const Dealing before = dealing();
  tuner_.tune(replicas, ranks[0].tokens_per_second);
  if (dealing() != before && groups_.world->rank() == 0) {
    log::info("dynamic batching: micro-batches of up to {}; the replicas take {}", dealing().micro_batch_size,
              fmt::format("{}", fmt::join(dealing().shares, ", ")));
  }
}

}  // namespace tlcoord
