#include "common/spec/run_length.h"

#include <cmath>

#include "proto/job/optimizer.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

// Rounds up, but not a product such as 1.1 × 100 that only its binary form puts above a whole number.
int64_t round_up_count(double count) { return static_cast<int64_t>(std::ceil(count * (1 - 1e-14))); }

}  // namespace

int64_t steps_of_epochs(const v1::Train& train, int64_t samples) {
  return round_up_count(train.epochs() * static_cast<double>(samples) / train.global_batch_size());
}

const char* length_key(const v1::Train& train) { return train.epochs() > 0 ? "train.epochs" : "train.steps"; }

void settle_steps(int64_t steps, v1::Train& train) {
  train.set_steps(steps);
  v1::Optimizer& optimizer = *train.mutable_optimizer();
  const auto percent_of_steps = [&](double percent) {
    return round_up_count(percent / 100 * static_cast<double>(steps));
  };
  if (optimizer.decay_steps() == 0) optimizer.set_decay_steps(steps);
  if (optimizer.warmup_percent() > 0)
    optimizer.set_warmup_steps(percent_of_steps(optimizer.warmup_percent()));
  if (optimizer.cooldown_percent() > 0)
    optimizer.set_cooldown_steps(percent_of_steps(optimizer.cooldown_percent()));
}

}  // namespace tlcoord
