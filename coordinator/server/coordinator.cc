#include "coordinator/server/coordinator.h"

#include <cstdlib>

#include "common/base/log.h"
#include "coordinator/server/port_probes.h"

namespace tlcoord {
namespace {

constexpr int kPlanners = 8;
// More jobs than a coordinator is likely to have taken since its backup.
constexpr int64_t kIdsSkippedAfterRestore = 100'000;

}  // namespace

Coordinator::Coordinator(const fs::path& state_dir, Heartbeats heartbeats, Keeping keeping)
    : logs_(state_dir / "logs", keeping.log_bytes),
      store_(state_dir / kStateFileName),
      cluster_(begin_term(), heartbeats, now(), keeping.finished_jobs) {
  change([](Cluster& cluster, Time now, Effects& effects) { cluster.tick(now, effects); });
  for (int count = 0; count < kPlanners; ++count)
    planners_.emplace_back(std::bind_front(&Coordinator::make_plans, this));
  prober_ = std::jthread(std::bind_front(&Coordinator::probe_ports, this));
  // Tick often enough that Cluster::tick does not mistake a normal gap for a stall of the coordinator.
  ticker_ = std::jthread([this, heartbeats](const std::stop_token& stop) {
    keep_time(stop, std::min(Milliseconds(50), (heartbeats.timeout - heartbeats.interval) / 8));
  });
}

// Every job has a folder for its logs, so an id is not used again even if state.db was replaced by an older
// copy.
StoredCluster Coordinator::begin_term() {
  StoredCluster stored = store_.load(now());
  const int64_t newest_stored = stored.jobs.empty() ? 0 : stored.jobs.back().sequence();
  stored.last_sequence = newest_stored;
  for (const std::string& job : logs_.jobs())
    stored.last_sequence = std::max(stored.last_sequence, sequence_of(job));
  if (stored.is_restored) {
    stored.last_sequence += kIdsSkippedAfterRestore;
    logs_.add_job(job_id(stored.last_sequence));
  }
  stored.is_restored = stored.last_sequence > newest_stored;
  if (stored.is_restored)
    log::warning("{} is older than the latest job; new jobs start at {}", kStateFileName,
                 job_id(stored.last_sequence + 1));
  stored.term = store_.begin_term();
  return stored;
}

void Coordinator::change(const Event& event) {
  const std::lock_guard lock(mutex_);
  Effects effects;
  event(cluster_, now(), effects);
  carry_out(effects);
}

bool Coordinator::report(WorkerSession& session, const v1::WorkerReport& report, bool is_first) {
  const std::lock_guard lock(mutex_);
  const auto current = sessions_.find(report.node().name());
  if (!is_first && (current == sessions_.end() || current->second != &session)) return false;
  Effects effects;
  cluster_.report(report, now(), effects);
  sessions_[report.node().name()] = &session;
  carry_out(effects);
  return true;
}

void Coordinator::close(WorkerSession& session, const std::string& node) {
  const std::lock_guard lock(mutex_);
  const auto current = sessions_.find(node);
  if (current == sessions_.end() || current->second != &session) return;
  sessions_.erase(current);
  Effects effects;
  cluster_.disconnect(node, now(), effects);
  carry_out(effects);
}

bool Coordinator::wait_until(const std::function<bool(const Cluster&)>& holds, Milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return job_changed_.wait_for(lock, timeout, [&] { return holds(cluster_); });
}

void Coordinator::store(const Effects& effects) {
  try {
    store_.save(cluster_, effects);
  } catch (const Error&) {
    logs_.free_up_space();
    store_.save(cluster_, effects);
  }
  for (const std::string& job : effects.store_jobs) logs_.add_job(job);
}

void Coordinator::carry_out(const Effects& effects) {
  try {
    store(effects);
  } catch (const Error& error) {
    // Memory is now ahead of the disk. Ranks outlive us, and the next start picks up from what was stored.
    log::error("cannot store the cluster's state, so the coordinator stops: {}", error.what());
    std::_Exit(kExitFailed);
  }
  for (const std::string& node : effects.forget_nodes) sessions_.erase(node);
  for (const std::string& node : effects.send_to) {
    if (const auto session = sessions_.find(node); session != sessions_.end())
      session->second->send(cluster_.assignment_for(node));
  }
  for (const int64_t sequence : effects.forget_jobs) logs_.forget(job_id(sequence));
  for (const std::string& line : effects.log) log::info("{}", line);
  tally_.add(effects);
  if (!effects.store_jobs.empty() || effects.has_news_for_clients) job_changed_.notify_all();
  plans_.insert(plans_.end(), effects.plans.begin(), effects.plans.end());
  if (!plans_.empty()) has_plans_.notify_all();
  probes_.insert(probes_.end(), effects.probes.begin(), effects.probes.end());
  if (!probes_.empty()) has_probes_.notify_all();
}

void Coordinator::make_plans(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_plans_.wait(lock, stop, [&] { return !plans_.empty(); }) && !stop.stop_requested()) {
    PlanRequest request = std::move(plans_.front());
    plans_.pop_front();
    lock.unlock();
    const PlanResult result = make_plan(std::move(request));
    lock.lock();
    Effects effects;
    cluster_.planned(result, now(), effects);
    carry_out(effects);
  }
}

void Coordinator::probe_ports(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_probes_.wait(lock, stop, [&] { return !probes_.empty(); }) && !stop.stop_requested()) {
    const std::vector<PortProbe> probes = std::exchange(probes_, {});
    lock.unlock();
    const std::vector<PortState> states = probe_all(probes);
    lock.lock();
    Effects effects;
    for (size_t index = 0; index < probes.size(); ++index)
      cluster_.probed(probes[index], states[index], now(), effects);
    carry_out(effects);
  }
}

void Coordinator::keep_time(const std::stop_token& stop, Milliseconds period) {
  std::unique_lock lock(mutex_);
  while (!job_changed_.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
    Effects effects;
    cluster_.tick(now(), effects);
    carry_out(effects);
  }
}

}  // namespace tlcoord
