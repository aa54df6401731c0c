#include "worker/engine/train/learning_rate.h"

#include "proto/job/optimizer.proto.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tlcoord {

double learning_rate(const v1::Optimizer& optimizer, int64_t step) {
  const int64_t warmup = optimizer.warmup_steps();
  if (step <= warmup) return optimizer.lr() * static_cast<double>(step) / static_cast<double>(warmup);
  if (optimizer.schedule() == v1::RATE_SCHEDULE_CONSTANT) return optimizer.lr();
  if (step >= optimizer.decay_steps()) return optimizer.min_lr();
  const bool is_wsd = optimizer.schedule() == v1::RATE_SCHEDULE_WSD;
  const int64_t peak_end =
      is_wsd ? std::max(warmup, optimizer.decay_steps() - optimizer.cooldown_steps()) : warmup;
  if (step <= peak_end) return optimizer.lr();
  const double done =
      static_cast<double>(step - peak_end) / static_cast<double>(optimizer.decay_steps() - peak_end);
  const double left = optimizer.schedule() == v1::RATE_SCHEDULE_COSINE
                          ? (1 + std::cos(std::numbers::pi * done)) / 2
                          : 1 - done;
  return optimizer.min_lr() + (optimizer.lr() - optimizer.min_lr()) * left;
}

}  // namespace tlcoord
