#include "coordinator/core/cluster.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/spec/job_check.h"
#include "coordinator/core/bad_nodes.h"
#include "coordinator/core/launchers.h"
#include "coordinator/core/scheduler.h"
#include "proto/errand.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/monitoring.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kMaxActiveJobs = 1000;
constexpr int64_t kStuckErrandMs = 1000;

v1::NodeState state_of(const v1::NodeRecord& node) {
  if (node.lost()) return v1::NODE_STATE_LOST;
  return node.info().leaving() || node.info().awaits_restart() || node.drained() ? v1::NODE_STATE_DRAINING
                                                                                 : v1::NODE_STATE_READY;
}

}  // namespace

Cluster::Cluster(StoredCluster stored, Heartbeats heartbeats, Time now, Milliseconds retention,
                 std::function<std::string()> make_key)
    : id_(std::move(stored.id)),
      term_(stored.term),
      heartbeats_(heartbeats),
      retention_(retention),
      make_key_(std::move(make_key)),
      is_restored_(stored.is_restored),
      last_sequence_(stored.last_sequence),
      last_tick_(now),
      schedule_at_ms_(0) {
  for (const v1::NodeRecord& node : stored.nodes) nodes_.by_name[node.info().name()] = {node, now};
  for (v1::JobRecord& record : stored.jobs) remember(Job(std::move(record), now));
}

std::optional<PlanRequest> Cluster::plan_request_for(const v1::SubmitRequest& request) const {
  check_job(request.job());
  if (task_of(request.job()).has_model && request.job().model().config_json().empty()) return std::nullopt;
  return PlanRequest{
      .spec = request.job(),
      .idle = request.wait_for_workers() ? std::nullopt : std::optional(nodes_.idle_capacities())};
}

v1::SubmitReply Cluster::submit(const v1::SubmitRequest& request, const std::optional<PlanResult>& planned,
                                const std::string& owner, Time now, Effects& effects) {
  v1::SubmitReply reply;
  if (const auto earlier = sequence_by_request_.find(request.request_id());
      earlier != sequence_by_request_.end()) {
    reply.set_job(job_id(earlier->second));
    return reply;
  }
  if (Job* shared = launched_by_others(request, owner, now)) {
    shared->add_launcher(request, effects);
    reply.set_job(shared->id());
    reply.set_joined(true);
    return reply;
  }
  refuse_if_full_or_clashing(request.job());
  if (planned && planned->error) throw JobError(*planned->error);

  v1::JobRecord record;
  record.set_owner(owner);
  if (!request.launch().key().empty()) {
    record.set_launch_key(owner + " " + request.launch().key());
    record.add_launchers(request.launch().launcher());
    record.set_launch_environment_checksum(request.launch().environment_checksum());
  }
  record.set_sequence(last_sequence_ + 1);
  record.set_request_id(request.request_id());
  record.set_wait_for_workers(request.wait_for_workers());
  *record.mutable_job() = request.job();
  record.mutable_job()->clear_has_state();
  if (!has_monitor_ && request.job().monitoring().interval_ms() != kDefaultSamplingInterval.count())
    record.add_notices("monitoring.interval has no effect, since only --http samples jobs");
  Job job(std::move(record), now);
  if (planned) {
    job.take_plan(*planned, effects);
  } else if (!request.wait_for_workers() && view().errand_runners(job).empty()) {
    if (const std::string& name = job.spec().model().name(); !name.empty())
      throw JobError("model.name", "no worker is there to download {}; start one, or pass --wait-for-workers",
                     name);
    throw JobError("model.path", "model.path: {} is not on this machine, and no worker is there to read it",
                   job.spec().model().path());
  }

  std::string id = remember(std::move(job)).id();
  effects.store_jobs.insert(id);
  effects.log.push_back(fmt::format("{} submitted: {}", id, request.job().name()));
  schedule(now, effects);
  reply.set_job(id);
  return reply;
}

Job* Cluster::launched_by_others(const v1::SubmitRequest& request, const std::string& owner, Time now) {
  const auto found = sequence_by_launch_.find(owner + " " + request.launch().key());
  if (found == sequence_by_launch_.end()) return nullptr;
  Job& job = jobs_.at(found->second);
  return joins(job.record(), request, now) ? &job : nullptr;
}

void Cluster::refuse_if_full_or_clashing(const v1::Job& job) const {
  if (active_.size() >= kMaxActiveJobs)
    throw JobError("", "{} jobs are queued or running, which is the limit; wait for some to end",
                   kMaxActiveJobs);
  if (task_of(job).runs_user_program) return;  // what it writes in its output is its own business
  for (const Job* other : active_) {
    if (!other->task().runs_user_program && other->spec().output() == job.output()) {
      throw JobError("output", "{} is in use by {}, which has not ended; cancel it or choose another output",
                     job.output(), other->id());
    }
  }
}

void Cluster::signal(const v1::SignalRequest& request, Effects& effects) {
  jobs_.at(job(request.job()).record().sequence()).signal(request, effects);
}

void Cluster::drain(const v1::DrainRequest& request, Time now, Effects& effects) {
  const auto found = nodes_.by_name.find(request.node());
  if (found == nodes_.by_name.end())
    throw InputError("there is no node '{}'; 'tlcoord nodes' lists them", printable(request.node()));
  const v1::NodeRecord& node = found->second.record;
  nodes_.set_drained(request.node(), request.drained(), effects);
  for (Job* job : active_) {
    if (request.drained() && (request.is_forced() || is_restartable(job->spec())))
      job->leave_node(node.info(), fmt::format("{} is being drained", request.node()), effects);
  }
  schedule(now, effects);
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
  Job& kept = jobs_.emplace(sequence, std::move(job)).first->second;
  if (!kept.is_over()) active_.push_back(&kept);
  return kept;
}

void Cluster::cancel(const std::string& job, Time now, Effects& effects, int stop_signal) {
  jobs_.at(this->job(job).record().sequence()).cancel(stop_signal, effects);
  schedule(now, effects);
}

int64_t Cluster::ask_for_stacks(const std::string& job, Time now, Effects& effects) {
  return jobs_.at(this->job(job).record().sequence()).ask_for_stacks(now, effects);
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
  // A restart keeps the identity. If the one that it replaced comes back, the state folder was copied.
  if (known.identity() != info.identity() || found->second.replaced_incarnation == info.incarnation()) {
    throw InputError("a worker named {} is already connected from {}; give this one another --name",
                     info.name(), known.address());
  }
}

// Returns whether an attempt has ended.
bool Cluster::observe(const v1::WorkerReport& report, Time now, Effects& effects) {
  if (report.node().leaving()) {
    for (Job* job : active_)
      job->leave_node(report.node(), fmt::format("the worker on {} is shutting down", report.node().name()),
                      effects);
  }
  bool any_ended = false;
  for (const v1::AttemptReport& attempt : report.attempts()) {
    Job* job = attempt.id().cluster() == id_ ? active_job(attempt.id().job()) : nullptr;
    if (job == nullptr || !job->holds_slots()) continue;
    job->observe(report.node(), attempt, now, effects);
    any_ended |= !job->holds_slots();
  }
  return any_ended;
}

// Returns whether what the node offers has changed.
bool Cluster::register_node(const v1::NodeInfo& info, Time now, Effects& effects) {
  KnownNode& node = nodes_.by_name[info.name()];
  const v1::NodeInfo& known = node.record.info();
  const bool is_new_process = known.incarnation() != info.incarnation();
  if (is_new_process) {
    node.replaced_incarnation = known.incarnation();
    for (Job* job : active_) job->lose_node(info.name(), "its worker was restarted", now, effects);
  }
  if (is_new_process || node.record.lost()) {
    effects.log.push_back(fmt::format("node {} joined from {} with {} and {}", info.name(), info.address(),
                                      count_of(info.cpu_slots(), "CPU slot"),
                                      count_of(info.gpus_size(), "GPU")));
  }
  const bool has_changed = is_new_process || !node.connected || known.leaving() != info.leaving() ||
                           known.awaits_restart() != info.awaits_restart();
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
  // Its ranks may well be alive, so only the heartbeat timeout ends their attempts.
  KnownNode& gone = nodes_.by_name.at(node);
  gone.connected = false;
  if (gone.record.info().leaving() && !gone.record.lost())
    lose_node(gone, "its worker shut down", now, effects);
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
  for (Job* job : active_) job->tick(now, heartbeats_.timeout, effects);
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
  for (Job* job : active_) job->lose_node(name, reason, now, effects);
}

// Retires the jobs that have ended, and then lets the scheduler hand out what is free.
void Cluster::schedule(Time now, Effects& effects) {
  Scheduler scheduler(view(), make_key_, now, effects);
  const bool is_restored = std::exchange(is_restored_, false);
  for (Job* job : active_) {
    review_failure(*job, nodes_, now, effects);
    if (is_restored) job->fail_if_it_may_have_run(effects);
    if (job->record().has_ending()) scheduler.save_if_needed(*job);
    if (!job->is_over()) continue;
    job->note_finish(now, effects);
    return_nodes_set_aside_by(*job, nodes_, effects);
    finished_.emplace(unix_ms(now), job->record().sequence());
  }
  std::erase_if(active_, [](const Job* job) { return job->is_over(); });
  scheduler.schedule(active_);
  schedule_at_ms_ = scheduler.next_pass_ms();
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
  for (const Job* job : active_) {
    job->assign(receiver.record.info(), assignment);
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
  const auto found =
      std::find_if(active_.begin(), active_.end(), [&](const Job* job) { return job->id() == id; });
  return found == active_.end() ? nullptr : *found;
}

const Job& Cluster::job(const std::string& id_or_name) const {
  if (const Job* found = find_job(id_or_name)) return *found;
  for (auto at = jobs_.rbegin(); at != jobs_.rend(); ++at) {
    if (at->second.spec().name() == id_or_name) return at->second;
  }
  throw InputError("there is no job '{}'; 'tlcoord jobs' lists them", printable(id_or_name));
}

v1::NodeList Cluster::nodes() const {
  std::map<std::string, Capacity> free;
  for (const Capacity& capacity : view().free_capacities()) free[capacity.node] = capacity;
  v1::NodeList list;
  for (const auto& [name, node] : nodes_.by_name) {
    v1::NodeStatus& status = *list.add_nodes();
    *status.mutable_info() = node.record.info();
    status.set_state(state_of(node.record));
    status.set_reason(node.record.reason());
    for (const v1::SnapshotShard& shard : node.snapshots)
      status.set_snapshot_bytes(status.snapshot_bytes() + shard.bytes());
    status.set_free_cpu_slots(free[name].slots);
    for (const v1::Gpu& gpu : free[name].gpus) status.add_free_gpu_ids(gpu.id());
  }
  return list;
}

}  // namespace tlcoord
