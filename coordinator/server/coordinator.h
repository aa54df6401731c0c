#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "coordinator/core/cluster.h"
#include "coordinator/server/log_store.h"
#include "coordinator/server/state_store.h"
#include "coordinator/server/tally.h"

namespace tlcoord {

// The open stream of one worker.
class WorkerSession {
 public:
  virtual ~WorkerSession() = default;
  // Must not block. A newer assignment may replace one that has not left yet.
  virtual void send(v1::Assignment assignment) = 0;
};

// The shell around Cluster: one lock, the clock, the database and the threads that plan and probe. Safe from
// any thread.
class Coordinator {
 public:
  Coordinator(const fs::path& state_dir, Heartbeats heartbeats, Keeping keeping);

  // Returns once the event's effects are stored.
  using Event = std::function<void(Cluster&, Time, Effects&)>;
  void change(const Event& event);

  // A session's first report makes it its node's session. Returns false for one that has been replaced.
  bool report(WorkerSession& session, const v1::WorkerReport& report, bool is_first);
  // After this returns, the session is no longer used.
  void close(WorkerSession& session, const std::string& node);

  template <typename Query>
  auto read(Query query) {
    const std::lock_guard lock(mutex_);
    return query(std::as_const(cluster_));
  }

  // Returns true once `holds` is, or false after `timeout`. It is tested whenever a job changes state.
  bool wait_until(const std::function<bool(const Cluster&)>& holds, Milliseconds timeout);

  UseByOwner use_by_owner() {
    const std::lock_guard lock(mutex_);
    return cluster_.use_by_owner(now());
  }

  // A liveness check: returns once no event is being handled, so it hangs if an event is stuck.
  void probe() { const std::lock_guard lock(mutex_); }

  Tally tally() {
    const std::lock_guard lock(mutex_);
    return tally_;
  }
  LogStore& logs() { return logs_; }

 private:
  // Unix time as of the start, and steady from then on.
  Time now() const { return Clock::now() + to_unix_; }
  StoredCluster begin_term();
  void store(const Effects& effects);
  void carry_out(const Effects& effects);
  void make_plans(const std::stop_token& stop);
  void probe_ports(const std::stop_token& stop);
  void keep_time(const std::stop_token& stop, Milliseconds period);

  const Clock::duration to_unix_ = steady_to_unix();
  std::mutex mutex_;
  std::condition_variable_any job_changed_;
  std::condition_variable_any has_plans_;
  std::condition_variable_any has_probes_;
  LogStore logs_;  // first, since on a full disk it frees space for the store
  StateStore store_;
  Cluster cluster_;
  std::map<std::string, WorkerSession*> sessions_;
  Tally tally_;
  std::deque<PlanRequest> plans_;
  std::vector<PortProbe> probes_;
  std::vector<std::jthread> planners_;
  std::jthread prober_;
  std::jthread ticker_;
};

}  // namespace tlcoord
