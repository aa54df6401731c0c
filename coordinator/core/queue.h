#pragma once

#include <compare>
#include <vector>

#include "coordinator/core/job.h"
#include "coordinator/core/usage.h"
#include "coordinator/core/user.h"

namespace tlcoord {

// The order in which waiting jobs are served, and how each job stands with its owner's quota.

// A job goes before any job of a lower standing, and may preempt it.
struct Standing {
  bool is_within_quota = true;
  int64_t priority = 0;

  auto operator<=>(const Standing&) const = default;
};

struct RankedJob {
  Job* job = nullptr;
  Standing standing;
  int gpus_left = INT32_MAX;  // of its owner's quota, once the owner's jobs before it have theirs
};

struct Ranking {
  std::vector<RankedJob> waiting;  // first in line first
  std::vector<RankedJob> running;
};

// `jobs` wait or run, and are given oldest first.
//
// An owner's quota goes first to the running jobs that cannot be preempted, and then to the others by
// priority and age.
//
// Within a standing, the order is:
// 1. Jobs that have run before, so that a failure or a preemption does not cost a job its place.
// 2. Jobs that have been first among their owner's for six hours, so that a heavy user is not starved.
// 3. The job whose owner has the least recent use. That counts an hour of each job that the owner runs or has
//    further up the queue, so that owners take turns when much becomes free at once.
Ranking rank_jobs(const std::vector<Job*>& jobs, const Quotas& quotas, const UseByOwner& uses, Time now,
                  Effects& effects);

}  // namespace tlcoord
