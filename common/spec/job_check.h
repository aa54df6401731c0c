#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "common/base/time.h"
#include "proto/job.pb.h"

namespace tlcoord {

inline constexpr int kMaxWorldSize = 65536;
inline constexpr std::array kPhaseNames = {"start", "step", "validation", "save"};  // by v1::Phase

// Does what --fresh asks.
void start_over(v1::Job& job);

// Refuses, with a JobError, values that are out of range. The client and the coordinator both call it.
void check_job(const v1::Job& job);

// Settings that work, but do not apply to this job. Needs the model's config.
std::vector<std::string> job_notices(const v1::Job& job);

inline bool is_training(const v1::Job& job) { return job.task() == v1::TASK_TRAIN; }
inline bool has_model(const v1::Job& job) {
  return is_training(job) || job.task() == v1::TASK_EVALUATE || job.task() == v1::TASK_GENERATE;
}
inline bool is_command(const v1::Job& job) { return job.task() == v1::TASK_COMMAND; }

// Whether the job may be started again, as for a drain. Any other job's program starts at most once.
inline bool is_restartable(const v1::Job& job) {
  return !is_command(job) || job.fault_tolerance().max_restarts() > 0 ||
         job.resources().min_world_size() > 0 || job.has_state();
}

inline bool wants_spares(const v1::Job& job) {
  return is_command(job) && is_restartable(job) && !job.fault_tolerance().restarts_cold();
}

// Whether its snapshot must become a checkpoint before the job ends or waits.
inline bool has_checkpoints(const v1::Job& job) { return is_training(job) || job.has_state(); }

inline bool allows_node(const v1::Job& job, const std::string& node) {
  const auto& allowed = job.resources().nodes();
  return allowed.empty() || std::ranges::count(allowed, node) > 0;
}

// Where the job states none and has no examples to measure.
inline int default_sequence_length(int positions) { return std::min(positions, 1024); }

inline constexpr Milliseconds kDefaultSamplingInterval{1000};
inline Milliseconds sampling_interval(const v1::Job& job) {
  const Milliseconds given(job.monitoring().interval_ms());
  return given.count() > 0 ? given : kDefaultSamplingInterval;
}

// Any command may turn out to use State.
inline bool wants_snapshots(const v1::Job& job) {
  return (is_training(job) || is_command(job)) && !job.fault_tolerance().never_snapshots();
}

// resources.device, with `auto` resolved by the job's other settings, else by what is at hand.
v1::DeviceKind device_for(const v1::Job& job, bool gpus_at_hand);

// dp, with the default resolved against the world size.
int data_parallel_size(const v1::Job& job);

// The world sizes that the job can run at, largest first.
std::vector<int> possible_sizes(const v1::Job& job);

// The stated world size, else dp × tp × pp. For an elastic job it is the most.
int world_size(const v1::Job& job);

}  // namespace tlcoord
