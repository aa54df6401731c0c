#include "worker/engine/train/progress_reporter.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace tlcoord {
namespace {

constexpr double kRateSmoothing = 0.1;
constexpr size_t kStepsInMedian = 7;
// The coordinator hears of only some reports, so each repeats the latest validations, up to this many losses.
constexpr size_t kMostValidationLosses = 128;

}  // namespace

ProgressReporter::ProgressReporter(Supervisor& supervisor, int64_t steps_done, bool is_leader)
    : supervisor_(supervisor), is_leader_(is_leader) {
  progress_.set_step(steps_done);
}

void ProgressReporter::report(v1::Phase phase) {
  progress_.set_phase(phase);
  supervisor_.report(progress_);
}

void ProgressReporter::note_step(const StepMetrics& metrics, const v1::Counters& counters) {
  const double rate = progress_.tokens_per_second();
  progress_.set_step(metrics.step);
  progress_.set_loss(metrics.loss);
  progress_.set_tokens_per_second(rate == 0 ? metrics.tokens_per_second
                                            : std::lerp(rate, metrics.tokens_per_second, kRateSmoothing));
  progress_.set_epoch(metrics.epoch);
  progress_.set_lr(metrics.lr);
  progress_.set_gradient_norm(metrics.gradient_norm);
  if (metrics.routing) {
    v1::RoutingStats& routing = *progress_.mutable_routing();
    routing.set_aux_loss(metrics.routing->aux_loss);
    routing.set_max_expert_load(metrics.routing->max_expert_load);
    routing.set_min_expert_load(metrics.routing->min_expert_load);
  }
  if (metrics.validation_loss) note_validation(metrics);
  *progress_.mutable_counters() = counters;
}

void ProgressReporter::note_validation(const StepMetrics& metrics) {
  progress_.set_validation_loss(metrics.validation_loss.value());
  progress_.set_validation_step(metrics.step);
  if (!is_leader_) return;
  auto& points = *progress_.mutable_validations();
  v1::ValidationPoint& point = *points.Add();
  point.set_step(metrics.step);
  point.set_loss(progress_.validation_loss());
  point.mutable_losses()->insert(metrics.validation_losses.begin(), metrics.validation_losses.end());
  if (points.size() * (1 + metrics.validation_losses.size()) > kMostValidationLosses)
    points.erase(points.begin());
}

void ProgressReporter::note_saves(int64_t snapshot_step, bool has_checkpoint) {
  progress_.set_snapshot_step(snapshot_step);
  progress_.set_has_saved(has_checkpoint);
}

void ProgressReporter::note_compute_time(double seconds, int samples) {
  if (samples != progress_.samples()) {
    compute_seconds_.clear();
    progress_.clear_step_compute_seconds();
    progress_.set_samples(samples);
  }
  compute_seconds_.push_back(seconds);
  if (compute_seconds_.size() < kStepsInMedian) return;
  std::array<double, kStepsInMedian> sorted{};
  std::partial_sort_copy(compute_seconds_.begin(), compute_seconds_.end(), sorted.begin(), sorted.end());
  progress_.set_step_compute_seconds(sorted[kStepsInMedian / 2]);
  compute_seconds_.pop_front();
}

}  // namespace tlcoord
