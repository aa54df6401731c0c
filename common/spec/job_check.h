#pragma once

#include <string>
#include <vector>

#include "common/base/time.h"
#include "common/spec/task.h"
#include "proto/job.proto.h"
#include "proto/job/choices.proto.h"

namespace tlcoord {

inline constexpr int kMaxWorldSize = 65536;

// Does what --fresh asks.
void start_over(v1::Job& job);

// Refuses, with a JobError, values that are out of range. The client and the coordinator both call it.
void check_job(const v1::Job& job);

// Settings that work, but do not apply to this job. Needs the model's config.
std::vector<std::string> job_notices(const v1::Job& job);

// Whether the job may be started again, as for a drain. Any other job's program starts at most once.
bool is_restartable(const v1::Job& job);

// Whether its restarts are warm: each rank gets a spare, and the engine's healthy ranks survive a failure.
bool restarts_warm(const v1::Job& job);

// Whether its snapshot must become a checkpoint before the job ends or waits.
bool has_checkpoints(const v1::Job& job);

bool allows_node(const v1::Job& job, const std::string& node);

// For a job that sets no data.sequence_length and has no prompt-completion examples to measure.
int default_sequence_length(int positions);

inline constexpr Milliseconds kDefaultSamplingInterval{1000};

bool wants_snapshots(const v1::Job& job);

// resources.device, with `auto` resolved by the job's other settings, else by what is at hand.
v1::DeviceKind device_for(const v1::Job& job, bool gpus_at_hand);

// The ranks of one replica: tp × pp × cp.
int64_t replica_size(const v1::Parallel& parallel);

// dp, with the default resolved against the world size, or without one against ep.
int data_parallel_size(const v1::Job& job);
int expert_parallel_size(const v1::Job& job);

// The world sizes that the job can run at, largest first.
std::vector<int> possible_sizes(const v1::Job& job);

// The stated world size, else dp × tp × pp × cp. For an elastic job it is the most.
int world_size(const v1::Job& job);

}  // namespace tlcoord
