#include "worker/engine/train/loss_watch.h"

#include <cmath>

namespace tlcoord {
namespace {

constexpr double kSpikeFactor = 1.5;
constexpr double kSpikeMargin = 1;  // a small loss jumps by large factors from batch to batch
constexpr double kSmoothing = 0.1;
// Harder data can raise the loss for good. The level follows that within some hundred steps, but not a
// blow-up.
constexpr double kMostRiseInAStep = 0.002;
constexpr double kMillion = 1e6;

}  // namespace

void LossWatch::observe(int64_t step, double loss) {
  const double level = trend_.level_millionths != 0 ? trend_.level_millionths / kMillion : loss;
  if (loss <= kSpikeFactor * level + kSpikeMargin) {
    trend_.spike_step = 0;
  } else if (trend_.spike_step == 0) {
    trend_.spike_step = step;
  }
  if (!std::isfinite(loss)) return;
  const double next = std::min(std::lerp(level, loss, kSmoothing), level + kMostRiseInAStep);
  trend_.level_millionths = std::llround(std::clamp(next * kMillion, 1.0, 1e18));
}

}  // namespace tlcoord
