#pragma once

#include <deque>
#include <optional>

#include "proto/attempt.proto.h"
#include "worker/engine/runtime/supervisor.h"
#include "worker/engine/train/metrics_file.h"

namespace tlcoord {

// What a training rank tells its worker: its phase, its last step, and how fast it goes.
class ProgressReporter {
 public:
  ProgressReporter(Supervisor& supervisor, int64_t steps_done, bool is_leader);

  int64_t step() const { return progress_.step(); }  // the last one finished
  v1::Phase phase() const { return progress_.phase(); }

  // Each phase has its own progress timeout.
  void report(v1::Phase phase);

  // These take effect with the next report.
  void note_step(const StepMetrics& metrics, const v1::Counters& counters);
  // The next step is this many times as much work as any so far, which its progress timeout allows for.
  void note_growth(double growth) { progress_.set_step_growth(growth); }
  void note_result(const std::string& summary) { progress_.set_summary(summary); }
  void note_saves(int64_t snapshot_step, bool has_checkpoint);
  // The coordinator finds stragglers by the median of recent steps. `samples` is this replica's share of the
  // step.
  void note_compute_time(double seconds, int samples);

 private:
  void note_validation(const StepMetrics& metrics);

  Supervisor& supervisor_;
  bool is_leader_;
  v1::Progress progress_;
  std::deque<double> compute_seconds_;
};

}  // namespace tlcoord
