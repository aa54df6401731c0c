#pragma once

#include "common/weights/manifest.h"

namespace tlcoord {

// Notices when the loss blows up, which is often many steps before it stops being finite. Checkpoints from
// then on are of no use, so one from before must be kept.
class LossWatch {
 public:
  const LossTrend& trend() const { return trend_; }
  void resume(const LossTrend& trend) { trend_ = trend; }

  void observe(int64_t step, double loss);
  // The step whose update made the weights of the present spike. INT64_MAX while the loss is sound.
  int64_t first_bad_step() const { return trend_.spike_step != 0 ? trend_.spike_step - 1 : INT64_MAX; }

 private:
  LossTrend trend_;
};

}  // namespace tlcoord
