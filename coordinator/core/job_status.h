#pragma once

#include <string>

#include "common/spec/names.h"
#include "coordinator/core/job.h"
#include "coordinator/core/user.h"
#include "proto/control.proto.h"
#include "proto/rank.proto.h"
#include "proto/state.proto.h"

namespace tlcoord {

// A job's record as users see it.
v1::JobStatus status_of(const v1::JobRecord& record);
// The same with its place in the queue, and without what `user` may not read.
v1::JobStatus status_for(const User& user, const Job& job);

// The total that progress counts towards: steps, samples to evaluate, or prompts. 0: unknown.
int64_t steps_of(const v1::JobRecord& record);

// Over all ranks and attempts.
v1::Counters total_counters(const v1::JobRecord& record);

// How a cancelled job's last attempt ended. Empty for a training job that saved.
std::string describe_stop(const v1::JobRecord& record);

// "cpu", or such as "cuda:3".
std::string device_of(const v1::RankStatus& rank);

}  // namespace tlcoord
