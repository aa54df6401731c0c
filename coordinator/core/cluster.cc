#include "coordinator/core/cluster.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/spec/job_check.h"
#include "coordinator/core/scheduler.h"
#include "proto/errand.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/monitoring.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kRememberedIncarnations = 16;
constexpr int64_t kStuckErrandMs = 1000;

// Workers report progress less often in a large cluster, so that all together send about this many such
// reports a second.
constexpr int64_t kProgressReportsPerSecond = 200;
constexpr int64_t kShortestProgressIntervalMs = 100;
constexpr size_t kMostJobsForEveryPass = 1000;
constexpr Milliseconds kLeastTimeBetweenPasses{200};

}  // namespace

Cluster::Cluster(StoredCluster stored, Heartbeats heartbeats, Time now, Milliseconds retention,
                 std::function<std::string()> make_key)
    : id_(std::move(stored.id)),
      term_(stored.term),
      heartbeats_(heartbeats),
      retention_(retention),
      make_key_(std::move(make_key)),
      health_(id_, term_, make_key_()),
      is_restored_(stored.is_restored),
      last_sequence_(stored.last_sequence),
      last_tick_(now),
      schedule_at_ms_(0) {
  for (const v1::NodeRecord& record : stored.nodes) {
    KnownNode& node = nodes_.by_name[record.info().name()] = {record, now};
    if (is_suspect(node)) HealthChecks::want(node, CheckReason::kFailure);
  }
  for (v1::JobRecord& record : stored.jobs) remember(Job(std::move(record), now));
  index_engaged_jobs();
}

void Cluster::set_quotas(const Quotas& quotas, Time now, Effects& effects) {
  if (std::exchange(quotas_, quotas) != quotas) schedule(now, effects);
}

void Cluster::signal(const v1::SignalRequest& request, const User& user, Effects& effects) {
  change(job_for(user, Right::kControl, request.job())).signal(request, effects);
}

// Always keeps the newest job, so that no id is used twice.
void Cluster::forget_old_jobs(Time now, Effects& effects) {
  for (auto at = finished_.begin();
       at != finished_.end() && unix_ms(now) - at->first >= retention_.count();) {
    const int64_t sequence = at->second;
    if (sequence == jobs_.rbegin()->first) {
      ++at;
      continue;
    }
    const v1::JobRecord& record = jobs_.at(sequence).record();
    sequence_by_request_.erase(record.request_id());
    if (const auto launch = sequence_by_launch_.find(record.launch_key());
        launch != sequence_by_launch_.end() && launch->second == sequence)
      sequence_by_launch_.erase(launch);
    effects.store_jobs.erase(job_id(sequence));
    effects.forget_jobs.insert(sequence);
    jobs_.erase(sequence);
    at = finished_.erase(at);
  }
  if (effects.forget_jobs.empty()) return;
  // Stopping at a job that has ended also spares the folders of later jobs that a restored backup does not
  // have.
  const auto oldest = std::ranges::find_if(
      jobs_, [](const auto& entry) { return entry.second.is_over() || entry.second.spec().has_upload(); });
  oldest_kept_job_ = oldest != jobs_.end() ? oldest->first : jobs_.rbegin()->first;
}

void Cluster::planned(const PlanResult& result, Time now, Effects& effects) {
  if (Job* job = active_job(result.request.job)) job->take_plan(result, effects);
  schedule(now, effects);
}

Job& Cluster::remember(Job job) {
  const int64_t sequence = job.record().sequence();
  last_sequence_ = std::max(last_sequence_, sequence);
  if (!job.record().request_id().empty()) sequence_by_request_[job.record().request_id()] = sequence;
  if (!job.record().launch_key().empty()) sequence_by_launch_[job.record().launch_key()] = sequence;
  if (job.is_over()) finished_.emplace(job.record().finished_ms(), sequence);
  if (job.is_over()) add_use(job.record().use(), use_of_ended_jobs_[job.record().owner()]);
  Job& kept = jobs_.emplace(sequence, std::move(job)).first->second;
  if (!kept.is_over()) active_.push_back(&kept);
  if (kept.is_engaged()) engaged_.emplace(sequence, &kept);
  return kept;
}

void Cluster::cancel(const std::string& job, const User& user, Time now, Effects& effects, int stop_signal) {
  change(job_for(user, Right::kControl, job)).cancel(user.name, stop_signal, effects);
  schedule(now, effects);
}

int64_t Cluster::ask_for_stacks(const std::string& job, const User& user, Time now, Effects& effects) {
  return change(job_for(user, Right::kControl, job)).ask_for_stacks(now, effects);
}

void Cluster::report(const v1::WorkerReport& report, Time now, Effects& effects) {
  const v1::NodeInfo& info = report.node();
  refuse_if_name_is_taken(info);
  if (const auto known = nodes_.by_name.find(info.name());
      known != nodes_.by_name.end() && known->second.record.info().incarnation() == info.incarnation() &&
      report.sequence() < known->second.report_sequence)
    return;
  // `predecessor` is the last report of the worker's previous process. It counts only for allocations that
  // were made to that process.
  bool must_schedule = report.has_predecessor() && observe(report.predecessor(), now, effects);
  must_schedule |= register_node(info, now, effects);
  KnownNode& node = nodes_.by_name.at(info.name());
  node.report_sequence = report.sequence();
  node.snapshots.assign(report.snapshots().begin(), report.snapshots().end());
  must_schedule |= observe(report, now, effects);
  note_unknown_attempts(report);
  node.stuck_errands = 0;
  for (const v1::ErrandReport& errand : report.errands()) {
    HealthChecks::observe(node, errand);
    node.stuck_errands += errand.idle_ms() > kStuckErrandMs ? 1 : 0;
    if (Job* job = errand.id().cluster() == id_ ? active_job(errand.id().job()) : nullptr)
      must_schedule |= job->observe_errand(info, errand, now, effects);
  }
  if (must_schedule) schedule(now, effects);
  effects.send_to.insert(info.name());
}

void Cluster::refuse_if_name_is_taken(const v1::NodeInfo& info) const {
  if (info.name().empty() || info.incarnation().empty())
    throw InputError("a worker's report needs its name and incarnation");
  const auto found = nodes_.by_name.find(info.name());
  if (found == nodes_.by_name.end() || !found->second.connected) return;
  const v1::NodeInfo& known = found->second.record.info();
  // A restart keeps the identity. If a process that was replaced comes back, its report was delayed or the
  // state folder was copied.
  const bool was_replaced = std::ranges::count(found->second.replaced_incarnations, info.incarnation()) > 0;
  if (known.identity() != info.identity() || was_replaced) {
    throw InputError("a worker named {} is already connected from {}; give this one another --name",
                     info.name(), known.address());
  }
}

// Returns whether an attempt has ended, or a job has become one that may be preempted.
bool Cluster::observe(const v1::WorkerReport& report, Time now, Effects& effects) {
  if (report.node().leaving()) {
    for (const auto& [sequence, job] : engaged_)
      job->leave_node(report.node(), fmt::format("the worker on {} is shutting down", report.node().name()),
                      effects);
  }
  bool has_changed = false;
  for (const v1::AttemptReport& attempt : report.attempts()) {
    Job* job = attempt.id().cluster() == id_ ? active_job(attempt.id().job()) : nullptr;
    if (job == nullptr || !job->holds_slots()) continue;
    const bool had_state = job->spec().has_state();
    job->observe(report.node(), attempt, now, effects);
    probe_missing_nodes(*job, effects);
    has_changed |= !job->holds_slots() || job->spec().has_state() != had_state;
  }
  return has_changed;
}

// Returns whether what the node offers has changed.
bool Cluster::register_node(const v1::NodeInfo& info, Time now, Effects& effects) {
  KnownNode& node = nodes_.by_name[info.name()];
  const v1::NodeInfo& known = node.record.info();
  const bool is_new_process = known.incarnation() != info.incarnation();
  if (is_new_process) {
    node.replaced_incarnations.push_back(known.incarnation());
    if (node.replaced_incarnations.size() > kRememberedIncarnations) node.replaced_incarnations.pop_front();
    HealthChecks::abandon(node);
    for (const auto& [sequence, job] : engaged_)
      job->lose_node(info.name(), "its worker was restarted", now, effects);
  }
  if (is_new_process || node.record.lost()) {
    effects.log.push_back(fmt::format("node {} joined from {} with {} and {}", info.name(), info.address(),
                                      count_of(info.cpu_slots(), "CPU slot"),
                                      count_of(info.gpus_size(), "GPU")));
  }
  const bool has_changed = is_new_process || !node.connected || known.leaving() != info.leaving() ||
                           known.awaits_restart() != info.awaits_restart();
  if (is_new_process) node.was_port_open = false;
  if (has_changed && !node.was_port_open)
    effects.probes.push_back({info.name(), info.incarnation(), snapshot_address(info)});
  if (has_changed) effects.store_nodes.insert(info.name());
  if (has_changed) ++nodes_.capacity_version;
  *node.record.mutable_info() = info;
  node.record.set_lost(false);
  node.last_heard = now;
  node.connected = true;
  return has_changed;
}

// Notes attempts that a worker runs and the coordinator has no record of. That happens only after the state
// was restored from a backup or lost.
void Cluster::note_unknown_attempts(const v1::WorkerReport& report) {
  KnownNode& node = nodes_.by_name.at(report.node().name());
  node.unknown_attempts.clear();
  for (const v1::AttemptReport& attempt : report.attempts()) {
    const v1::AttemptId& id = attempt.id();
    const Job* job = id.cluster() == id_ ? find_job(id.job()) : nullptr;
    if (job != nullptr && job->record().has_attempt() && id.number() <= job->record().attempt().number())
      continue;
    node.unknown_attempts.push_back(id);
    if (Job* active = job != nullptr ? active_job(id.job()) : nullptr)
      active->note_unknown_attempt(id.number());
    if (id.cluster() == id_) last_sequence_ = std::max(last_sequence_, sequence_of(id.job()));
  }
}

void Cluster::disconnect(const std::string& node, Time now, Effects& effects) {
  // Its ranks may well be alive, so this alone ends no attempt.
  KnownNode& gone = nodes_.by_name.at(node);
  gone.connected = false;
  if (gone.record.info().leaving() && !gone.record.lost())
    lose_node(gone, "its worker shut down", now, effects);
  for (const auto& [sequence, job] : engaged_by_node_[node]) probe_missing_nodes(*job, effects);
  schedule(now, effects);
}

void Cluster::tick(Time now, Effects& effects) {
  // Time during which the coordinator itself was stalled does not count against the workers' heartbeats.
  const Clock::duration gap = now - std::exchange(last_tick_, now);
  const bool was_stalled = gap > (heartbeats_.timeout - heartbeats_.interval) / 2;
  bool lost_any = false;
  for (auto& [name, node] : nodes_.by_name) {
    if (was_stalled) node.last_heard = std::min(now, node.last_heard + gap);
    if (node.record.lost() || now - node.last_heard <= heartbeats_.timeout) continue;
    lose_node(node, fmt::format("no heartbeat for {}", format_duration(to_seconds(heartbeats_.timeout))), now,
              effects);
    lost_any = true;
  }
  for (const auto& [sequence, job] : engaged_) {
    job->tick(now, heartbeats_.timeout, effects);
    probe_missing_nodes(*job, effects);
  }
  conclude_checks(now, effects);
  if (lost_any || (schedule_at_ms_ && unix_ms(now) >= *schedule_at_ms_)) schedule(now, effects);
  forget_old_jobs(now, effects);
}

void Cluster::lose_node(KnownNode& node, const std::string& reason, Time now, Effects& effects) {
  const std::string& name = node.record.info().name();
  node.record.set_lost(true);
  node.snapshots.clear();
  ++nodes_.capacity_version;
  node.connected = false;
  effects.store_nodes.insert(name);
  effects.log.push_back(fmt::format("node {} lost: {}", name, reason));
  HealthChecks::abandon(node);
  effects.has_news_for_clients = true;
  for (const auto& [sequence, job] : engaged_) job->lose_node(name, reason, now, effects);
}

// A pass takes time in proportion to the jobs, so with many of them, events that come close together share
// one.
void Cluster::schedule(Time now, Effects& effects) {
  if (active_.size() > kMostJobsForEveryPass && now - last_pass_ < kLeastTimeBetweenPasses) {
    schedule_at_ms_ = unix_ms(last_pass_ + kLeastTimeBetweenPasses);
    return;
  }
  last_pass_ = now;
  Scheduler scheduler(view(), engaged_, make_key_, now, effects);
  retire_ended_jobs(scheduler, now, effects);
  std::vector<Job*> contenders = active_;
  std::erase_if(contenders,
                [](const Job* job) { return job->is_ending() || !job->record().awaited_jobs().empty(); });
  scheduler.schedule(rank_jobs(contenders, quotas_, use_by_owner(now), now, effects));
  schedule_at_ms_ = scheduler.next_pass_ms();
  index_engaged_jobs();
  if (scheduler.is_ranking_outdated()) return schedule(now, effects);
  health_.begin_checks(nodes_, view(), effects);
}

// A job is younger than those that it runs after, so one sweep reaches the end of any chain.
void Cluster::retire_ended_jobs(Scheduler& scheduler, Time now, Effects& effects) {
  const bool is_restored = std::exchange(is_restored_, false);
  for (Job* job : active_) {
    HealthChecks::review_failure(*job, nodes_, effects);
    job->follow_awaited_jobs(jobs_, effects);
    if (is_restored) job->fail_if_it_may_have_run(effects);
    if (job->record().has_ending()) scheduler.save_if_needed(*job);
    if (!job->is_over()) continue;
    job->note_finish(now, effects);
    add_use(job->record().use(), use_of_ended_jobs_[job->record().owner()]);
    finished_.emplace(unix_ms(now), job->record().sequence());
    engaged_.erase(job->record().sequence());
  }
  std::erase_if(active_, [](const Job* job) { return job->is_over(); });
}

void Cluster::index_engaged_jobs() {
  std::erase_if(engaged_, [](const auto& entry) {
    return !entry.second->record().has_attempt() && !entry.second->record().has_errand();
  });
  engaged_by_node_.clear();
  for (const auto& entry : engaged_) {
    const v1::JobRecord& record = entry.second->record();
    if (record.has_errand()) engaged_by_node_[record.errand().node()].insert(entry);
    for (const v1::JobFolder& folder : record.folders()) engaged_by_node_[folder.node()].insert(entry);
    for (const v1::Allocation& allocation : record.attempt().allocations())
      engaged_by_node_[allocation.node()].insert(entry);
    for (const auto& reserved : record.attempt().host_memory().snapshot_bytes())
      engaged_by_node_[reserved.first].insert(entry);
  }
}

UseByOwner Cluster::use_by_owner(Time now) const {
  UseByOwner uses = use_of_ended_jobs_;
  for (const auto& [sequence, job] : engaged_)
    add_use(use_of(job->record(), unix_ms(now)), uses[job->record().owner()]);
  return uses;
}

v1::Assignment Cluster::assignment_for(const std::string& node) {
  v1::Assignment assignment;
  assignment.set_cluster(id_);
  assignment.set_term(term_);
  assignment.set_heartbeat_interval_ms(heartbeats_.interval.count());
  assignment.set_heartbeat_timeout_ms(heartbeats_.timeout.count());
  const KnownNode& receiver = nodes_.by_name.at(node);
  assignment.set_incarnation(receiver.record.info().incarnation());
  assignment.set_answers(receiver.report_sequence);
  assignment.set_sequence(++assignments_);
  assignment.set_link_key(health_.link_key());
  assignment.set_progress_interval_ms(
      std::max(kShortestProgressIntervalMs, 1000 * std::ssize(nodes_.by_name) / kProgressReportsPerSecond));
  assignment.set_oldest_kept_job(oldest_kept_job_);
  if (receiver.check.errand) *assignment.add_errands() = *receiver.check.errand;
  for (const auto& [id, session] : sessions_) {
    if (session.node == node && session.incarnation == assignment.incarnation())
      *assignment.add_sessions() = session.orders;
  }
  EngagedJobs concerned = engaged_by_node_[node];
  for (const v1::SnapshotShard& shard : receiver.snapshots) {
    if (Job* job = active_job(shard.attempt().job())) concerned.emplace(job->record().sequence(), job);
  }
  for (const auto& [sequence, job] : concerned) {
    job->assign(receiver.record.info(), assignment);
    if (job->keeps_spares_on(receiver.record)) assignment.add_jobs_with_spares(job->id());
    const auto is_its = [id = job->id()](const v1::SnapshotShard& shard) {
      return shard.attempt().job() == id;
    };
    const bool has_shards = std::any_of(receiver.snapshots.begin(), receiver.snapshots.end(), is_its);
    if (!has_shards && !job->record().attempt().host_memory().snapshot_bytes().contains(node)) continue;
    v1::SnapshotLease& lease = *assignment.add_snapshot_leases() = job->snapshot_lease(id_);
    lease.set_is_needed(has_shards && view().needs_shards_on(*job, node));
  }
  assignment.mutable_unknown_attempts()->Add(receiver.unknown_attempts.begin(),
                                             receiver.unknown_attempts.end());
  return assignment;
}

Job* Cluster::active_job(const std::string& id) {
  const Job* job = find_job(id);
  return job == nullptr || job->is_over() ? nullptr : &change(*job);
}

const Job& Cluster::job(const std::string& id_or_name) const {
  if (const Job* found = find_job(id_or_name)) return *found;
  for (auto at = jobs_.rbegin(); at != jobs_.rend(); ++at) {
    if (at->second.spec().name() == id_or_name) return at->second;
  }
  throw InputError("there is no job '{}'; 'tlcoord jobs' lists them", printable(id_or_name));
}

const Job& Cluster::job_for(const User& user, Right right, const std::string& id_or_name) const {
  const Job* found = find_job(id_or_name);
  for (auto at = jobs_.rbegin(); found == nullptr && at != jobs_.rend(); ++at) {
    if (at->second.spec().name() == id_or_name && at->second.record().owner() == user.name &&
        user.role == UserRole::kClient)
      found = &at->second;
  }
  if (found == nullptr) found = &job(id_or_name);
  if (has_right(user, right, found->record())) return *found;
  throw DeniedError("{} belongs to '{}', and this token is for '{}'; ask that owner or an administrator",
                    found->id(), found->record().owner(), user.name);
}

}  // namespace tlcoord
