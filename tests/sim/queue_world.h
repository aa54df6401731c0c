#pragma once

#include <map>
#include <vector>

#include "coordinator/core/cluster.h"

namespace tlcoord::test {

struct QueuedJob {
  std::string owner;
  Milliseconds arrival{};
  Milliseconds length{};  // at its full size
  int gpus = 1;
  int least_gpus = 0;  // if it is elastic
  int priority = 0;
  bool is_restartable = false;
};

struct JobOutcome {
  Milliseconds first_start{-1};  // since the world began
  Milliseconds end{};
  double gpu_seconds = 0;          // of work, without starting and saving
  double gpu_seconds_in_time = 0;  // the part of that before the last job arrived
  int preemptions = 0;
};

// The real coordinator's core with faultless workers, over hours or days. A job takes a minute to start, and
// half a minute to save when it is stopped. After every event the world checks the rules of sharing, and
// throws an Error for a broken one.
class QueueWorld {
 public:
  QueueWorld(int nodes, int gpus_per_node, Quotas quotas);

  // Until all have ended. `jobs` are in the order of their arrival.
  std::vector<JobOutcome> run(const std::vector<QueuedJob>& jobs);

 private:
  struct Running {
    int attempt = 0;
    Time started;
    Time ends;
    bool is_stopping = false;
  };

  void submit(const QueuedJob& job);
  void end_attempt(int64_t sequence);
  void follow_decisions();
  void check_preemption(const Job& victim) const;
  void check_queue() const;
  int gpus_of(const std::string& owner, bool with_restartable) const;
  bool is_over_quota(const std::string& owner, int more = 0) const;

  Time now_ = kBeginning;
  Time last_arrival_;
  Quotas quotas_;
  int gpus_;
  int gpus_per_node_;
  Cluster cluster_;
  Effects effects_;
  std::map<std::string, v1::NodeInfo> nodes_;
  std::vector<QueuedJob> jobs_;  // by sequence, from 1, as are the outcomes
  std::vector<JobOutcome> outcomes_;
  std::map<int64_t, Running> running_;
  std::set<int64_t> unfinished_;

  static constexpr Time kBeginning{std::chrono::hours(1)};
};

}  // namespace tlcoord::test
