#include "coordinator/core/scheduler.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/plan/settings.h"
#include "coordinator/core/health_checks.h"
#include "coordinator/core/preemption.h"
#include "coordinator/core/resume_point.h"
#include "coordinator/core/survivors.h"
#include "proto/errand.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

// On one node at a time. Steps that are stuck on storage do not count, so a hung mount blocks no other job.
constexpr int kMostPrepareSteps = 8;
constexpr int64_t kPrepareRetryMs = 1000;
constexpr int64_t kPassPeriodMs = 60'000;  // while jobs wait, since their order changes with time
constexpr int64_t kRestAfterShrinkingMs = 20'000;
// These bound the time of a pass. A placement's effort is the number of nodes and jobs that it goes over.
constexpr int kEffortOfAPass = 40'000;
constexpr int kEffortOfAPreemption = 10'000;
constexpr int kLeastPlacementsInAPass = 32;

const std::string kWaitingBehind = "waiting behind a job that is ahead of it in the queue";

// A clause to append to a job's reason for waiting. Empty if no node is drained.
std::string describe_drained(std::vector<std::string> names) {
  constexpr size_t kMostNames = 5;
  if (names.empty()) return "";
  if (names.size() > kMostNames) {
    names.resize(kMostNames);
    names.emplace_back("others");
  }
  return "; drained or set aside, as 'tlcoord nodes' explains: " + join(names, ", ");
}

// Why a planned job that an idle cluster could hold does not start now.
std::string explain_wait(const v1::Job& job, const v1::Plan& plan, const std::vector<Capacity>& free) {
  if (place(job, plan, free)) return kWaitingBehind;
  if (place(job, 0, free))
    return fmt::format("waiting for memory: a rank needs {}", describe_needs(job, plan));
  return fmt::format("waiting for {}: it {}", is_on_gpus(plan) ? "GPUs" : "slots",
                     describe_shortage(job, free, "can spare"));
}

void keep_common_part(const Capacity& other, Capacity& capacity) {
  capacity.slots = std::min(capacity.slots, other.slots);
  capacity.cores = std::min(capacity.cores, other.cores);
  capacity.memory_bytes = std::min(capacity.memory_bytes, other.memory_bytes);
  std::erase_if(capacity.gpus, [&](const v1::Gpu& gpu) {
    return std::ranges::count(other.gpus, gpu.id(), &v1::Gpu::id) == 0;
  });
}

// Whether the job's latest failures suggest that the node itself is at fault.
bool keeps_failing_on(const Job& job, const std::string& node) {
  return job.record().fruitless_failures() >= 2 && std::ranges::count(job.nodes_to_avoid(), node) > 0;
}

}  // namespace

void Scheduler::schedule(Ranking ranking) {
  ranking_ = std::move(ranking);
  if (!ranking_.waiting.empty()) idle_ = cluster_.idle_capacities();
  int position = 0;
  for (const RankedJob& entry : ranking_.waiting) {
    advance(entry);
    Job& job = *entry.job;
    if (job.is_engaged()) engaged_.emplace(job.record().sequence(), &job);
    has_started_any_ |= job.holds_slots();
    has_started_under_quota_ |= job.holds_slots() && entry.gpus_left != INT32_MAX;
    job.note_queue_position(job.is_waiting() ? ++position : 0);
  }
  if (position > 0) request_pass_at(unix_ms(now_) + kPassPeriodMs);
  if (!is_anyone_waiting_) grow_one_elastic_job();
}

// Takes a waiting job as far as it can go: it must be prepared, planned and then placed.
void Scheduler::advance(const RankedJob& entry) {
  Job& job = *entry.job;
  const v1::JobRecord& record = job.record();
  if (job.needs_preparation()) prepare(job);
  if (!record.has_plan() && !job.needs_config())
    job.ask_for_plan(idle_, cluster_.capacity_version(), effects_);
  if (!record.storage_problem().empty()) return save_if_needed(job);
  if (job.needs_preparation() || !record.has_plan()) {
    is_anyone_waiting_ = true;
    return wait_for_plan(job);
  }
  consider(entry);
  // The wait may be long, and a snapshot lasts only as long as the workers that hold it.
  if (job.is_waiting() && !job.is_being_planned()) save_if_needed(job);
}

void Scheduler::wait_for_plan(Job& job) {
  if (job.record().has_errand()) return;
  if (job.needs_preparation() && are_errand_runners_busy_)
    return job.wait("waiting for a worker to prepare it");
  const v1::Job spec = job.record().has_plan() ? job.spec() : with_device_for(job.spec(), idle_);
  const std::optional<std::vector<v1::Allocation>> allocations = place(spec, 0, idle_);
  if (!allocations) {
    job.wait("waiting for workers: it " + describe_shortage(spec, idle_, "have") +
             describe_drained(cluster_.drained_nodes(spec)));
  } else if (job.needs_preparation()) {
    job.wait("waiting for a worker to prepare it");
  } else if (job.is_being_planned()) {
    job.wait("being planned");
    for (const v1::Allocation& allocation : *allocations) reserved_nodes_.insert(allocation.node());
  } else {
    job.wait("waiting for workers: " + job.planning_problem());
  }
}

// For a job that is ready to start. Within a pass, what is free only shrinks, and later jobs may preempt no
// more. So a job cannot start if an earlier one of its shape could not.
void Scheduler::consider(const RankedJob& entry) {
  Job& job = *entry.job;
  if (!entry.standing.is_within_quota && !is_restartable(job.spec())) {
    return job.wait(fmt::format(
        "waiting for its owner's quota: it needs {}, and only a restartable job may exceed the quota",
        count_of(devices_needed(job.record()).gpus, "GPU")));
  }
  const bool is_new = !job.record().has_attempt();
  if (const auto like = blocked_shapes_.find(job.shape()); is_new && like != blocked_shapes_.end())
    return job.wait_like(*like->second);
  if (placements_ >= std::max(kLeastPlacementsInAPass, kEffortOfAPass / effort_of_a_placement())) {
    // The next pass gets further if this one has started jobs. Otherwise too many jobs are waiting before
    // this one.
    if (has_started_any_) request_pass_at(unix_ms(now_));
    return job.wait(kWaitingBehind);
  }
  ++placements_;

  if (!try_to_start(entry) && is_new) blocked_shapes_.emplace(job.shape(), &job);
  if (!job.is_waiting()) return;
  is_anyone_waiting_ = true;
  job.note_holders(cluster_.holders_for(job.spec()));
}

void Scheduler::prepare(Job& job) {
  if (job.record().has_errand() || are_errand_runners_busy_) return;
  if (job.is_backing_off(now_)) return request_pass_at(job.record().not_before_ms());
  const std::vector<const KnownNode*> runners = cluster_.errand_runners(job);
  if (runners.empty()) return;
  std::map<std::string, int> errands = cluster_.errands_by_node();
  const auto load = [&](const KnownNode* node) {
    return std::pair(is_out_of_service(node->record),
                     errands[node->record.info().name()] - node->stuck_errands);
  };
  const KnownNode* runner = *std::ranges::min_element(runners, {}, load);
  if (load(runner).second < kMostPrepareSteps)
    return job.begin_prepare(runner->record.info(), make_key_(), effects_);
  are_errand_runners_busy_ = job.spec().resources().nodes().empty() && job.spec().unix_user().empty();
  request_pass_at(unix_ms(now_) + kPrepareRetryMs);
}

bool Scheduler::try_to_start(const RankedJob& entry) {
  Job& job = *entry.job;
  const v1::Plan& plan = job.record().plan();
  const v1::Job spec = limited_to_quota(entry);
  if (!place(spec, 0, idle_)) {
    job.wait("waiting for workers: it " + describe_shortage(spec, idle_, "have") +
             describe_drained(cluster_.drained_nodes(spec)));
    return false;
  }
  const std::vector<Capacity> free = cluster_.free_capacities(&job);
  if (job.is_backing_off(now_)) {
    request_pass_at(job.record().not_before_ms());
    job.wait(fmt::format("backing off, since {} attempts in a row failed with no progress",
                         job.record().fruitless_failures()));
  } else {
    const std::vector<Capacity> usable = usable_now(job, free);
    const Placement placement =
        place_attempt(spec, plan, job.plans_by_size(), usable, free, job.places_to_keep());
    if (!placement.allocations.empty()) {
      if (start_unless_snapshot_is_unreachable(job, avoid_failed_nodes(job, spec, placement, usable, free)))
        return true;
    } else if (placement.unplanned_size != 0) {
      job.ask_for_size(placement.unplanned_size, effects_);
    } else if (!placement.host.why_no_snapshots.empty()) {
      // Reserving nodes could deadlock: the memory may be held by a later job that waits to restart on them.
      job.wait("waiting for memory for snapshots: " + placement.host.why_no_snapshots);
      return false;
    } else if (make_room(entry, spec)) {
      return true;
    } else {
      job.wait(explain_wait(spec, plan, free));
    }
  }
  reserve_nodes_for(spec, plan, free);
  return false;
}

// While other owners wait, an elastic job that is within its quota starts at a size that keeps it so.
v1::Job Scheduler::limited_to_quota(const RankedJob& entry) const {
  v1::Job spec = entry.job->spec();
  const auto is_rival = [&](const RankedJob& other) {
    return other.job->is_waiting() && other.job->record().owner() != entry.job->record().owner();
  };
  if (entry.standing.is_within_quota && world_size(spec) > entry.gpus_left &&
      std::ranges::any_of(ranking_.waiting, is_rival))
    spec.mutable_resources()->set_world_size(largest_size_within(spec, entry.gpus_left));
  return spec;
}

// What will be free for the job once `releases` and the attempts that are stopping have gone, less the claims
// of the jobs before it.
std::vector<Capacity> Scheduler::unclaimed(const Job& job, Releases releases) const {
  for (const RankedJob& each : ranking_.running) {
    if (each.job->is_stopping()) releases[each.job] = 0;
  }
  std::vector<Capacity> capacities = cluster_.future_capacities(&job, releases);
  for (const Claim& claim : claims_)
    subtract_allocations(claim.job->spec(), claim.job->record().plan(), claim.allocations, capacities);
  return capacities;
}

std::vector<Capacity> Scheduler::usable_now(const Job& job, std::vector<Capacity> free) const {
  if (!claims_.empty()) {
    const std::vector<Capacity> later = unclaimed(job, {});
    for (size_t index = 0; index < free.size(); ++index) keep_common_part(later.at(index), free[index]);
  }
  // A restart does not wait for a suspect node's health check, unless it keeps failing there.
  std::erase_if(free, [&](const Capacity& each) {
    const bool awaits_check = is_suspect(*cluster_.find_node(each.node)) &&
                              (!job.record().has_attempt() || keeps_failing_on(job, each.node));
    return awaits_check || reserved_nodes_.contains(each.node);
  });
  return free;
}

// Keeps off as many of the nodes of the job's latest failures as it can without getting smaller.
Placement Scheduler::avoid_failed_nodes(const Job& job, const v1::Job& spec, Placement placement,
                                        const std::vector<Capacity>& usable,
                                        const std::vector<Capacity>& free) const {
  for (std::vector<std::string> avoided = job.nodes_to_avoid(); !avoided.empty(); avoided.pop_back()) {
    std::vector<Capacity> others = usable;
    std::erase_if(others, [&](const Capacity& each) { return std::ranges::count(avoided, each.node) > 0; });
    Placement elsewhere =
        place_attempt(spec, job.record().plan(), job.plans_by_size(), others, free, job.places_to_keep());
    const bool keeps_snapshots =
        elsewhere.host.why_no_snapshots.empty() || !placement.host.why_no_snapshots.empty();
    if (!elsewhere.allocations.empty() &&
        ranks_in(elsewhere.allocations) == ranks_in(placement.allocations) && keeps_snapshots)
      return elsewhere;
  }
  return placement;
}

// Preempts jobs if what is being freed already is not enough. Returns whether the job now has a claim.
bool Scheduler::make_room(const RankedJob& entry, const v1::Job& spec) {
  Job& job = *entry.job;
  const v1::Plan& plan = job.record().plan();
  const TryPlacement try_placement = [&](const Releases& releases) {
    std::vector<Capacity> usable = unclaimed(job, releases);
    std::erase_if(usable, [&](const Capacity& each) { return reserved_nodes_.contains(each.node); });
    const Placement placement = place_attempt(spec, plan, job.plans_by_size(), usable, usable);
    return placement.unplanned_size != 0 ? place(spec, plan, usable).value() : placement.allocations;
  };
  std::vector<v1::Allocation> allocations = try_placement({});
  if (allocations.empty()) {
    const int trials = kEffortOfAPreemption / effort_of_a_placement();
    const Releases victims = choose_victims(entry, ranking_.running, try_placement, trials);
    if (victims.empty()) return false;
    for (const RankedJob& each : ranking_.running) {
      if (victims.contains(each.job)) each.job->preempt(job, victims.at(each.job) > 0, now_, effects_);
    }
    allocations = try_placement({});
    if (allocations.empty()) return false;
  }
  const auto checked = std::ranges::find_if(allocations, [&](const v1::Allocation& each) {
    return !cluster_.find_node(each.node())->check.is_idle();
  });
  job.wait(checked != allocations.end() ? "waiting for the health check of " + checked->node()
                                        : "waiting for the jobs that are stopping to free its devices");
  claims_.push_back({&job, std::move(allocations)});
  return true;
}

bool Scheduler::start_unless_snapshot_is_unreachable(Job& job, const Placement& placement) {
  const std::vector<v1::ShardLocation> snapshot = cluster_.newest_snapshot(job);
  const auto holder = cluster_.unreachable_snapshot_holder(job);
  if (holder && snapshot.empty() && !survivors_hold_state(job.record().attempt(), placement.allocations)) {
    job.wait(fmt::format("waiting to hear from {}, which may hold its snapshot", *holder));
    return false;
  }
  job.start({placement, snapshot, make_key_()}, now_, effects_);
  return true;
}

// Only one, since a second job would count on the same free capacity.
void Scheduler::grow_one_elastic_job() {
  std::vector<RankedJob> running = ranking_.running;
  std::ranges::stable_sort(running, std::greater(), &RankedJob::standing);
  for (const RankedJob& each : running) {
    Job* job = each.job;
    const int size = job->record().attempt().ranks_size();
    if (size == world_size(job->spec())) continue;
    if (const int64_t rested_ms = job->record().preempted_ms() + kRestAfterShrinkingMs;
        job->record().preemptions() > 0 && unix_ms(now_) < rested_ms) {
      request_pass_at(rested_ms);
      continue;
    }
    std::vector<Capacity> free = cluster_.free_capacities(job);
    std::erase_if(free,
                  [&](const Capacity& capacity) { return is_suspect(*cluster_.find_node(capacity.node)); });
    const Placement placement =
        place_attempt(job->spec(), job->record().plan(), job->plans_by_size(), free, free);
    if (placement.unplanned_size > size) return job->ask_for_size(placement.unplanned_size, effects_);
    const int larger = placement.allocations.empty() ? 0 : ranks_in(placement.allocations);
    if (larger > size) return job->move(fmt::format("it can grow to {} ranks", larger), effects_);
  }
}

void Scheduler::save_if_needed(Job& job) {
  const v1::JobRecord& record = job.record();
  if (!has_checkpoints(job.spec()) || !record.has_attempt() || record.has_errand()) return;
  // Even without a snapshot to save, the step finishes run.log or tests whether the storage has recovered.
  const bool runs_without_snapshot = record.has_ending() || !record.storage_problem().empty();
  if (record.is_snapshot_saved() && !runs_without_snapshot) return;
  if (cluster_.unreachable_snapshot_holder(job)) return;
  if (job.is_backing_off(now_)) return request_pass_at(record.not_before_ms());

  const std::vector<v1::ShardLocation> shards =
      record.is_snapshot_saved() ? std::vector<v1::ShardLocation>() : cluster_.newest_snapshot(job);
  // An uploaded job's checkpoints are in its first node's folder.
  const KnownNode* home = record.folders().empty() ? nullptr : cluster_.find_node(record.folders(0).node());
  if (home != nullptr && !home->connected) home = nullptr;
  if (!shards.empty()) {
    const std::string& holder = home != nullptr ? home->record.info().name() : shards[0].holder().node();
    v1::SnapshotOrders snapshot;
    choose_holders({shards.begin(), shards.end()}, holder, 0, snapshot);
    return job.begin_save(cluster_.node_info(holder), snapshot, effects_);
  }
  if (!runs_without_snapshot) return;
  if (home != nullptr) return job.begin_save(home->record.info(), {}, effects_);
  const std::vector<const KnownNode*> runners = cluster_.errand_runners(job);
  if (runners.empty()) {
    if (record.has_ending()) job.end_without_save_step(effects_);
    return;
  }
  // Prefer a node that ran the job, since it is known to see the output folder.
  const auto ran_job = std::ranges::find_if(runners, [&](const KnownNode* node) {
    const std::string& name = node->record.info().name();
    return std::ranges::count(record.attempt().allocations(), name, &v1::Allocation::node) > 0;
  });
  const KnownNode* runner = ran_job != runners.end() ? *ran_job : runners.front();
  job.begin_save(runner->record.info(), {}, effects_);
}

// Prefers the nodes that have the most free already.
void Scheduler::reserve_nodes_for(const v1::Job& spec, const v1::Plan& plan,
                                  const std::vector<Capacity>& free) {
  std::map<std::string_view, int64_t> free_devices;
  for (const Capacity& each : free)
    free_devices[each.node] = is_on_gpus(plan) ? std::ssize(each.gpus) : each.slots;
  std::vector<Capacity> nodes = idle_;
  std::ranges::stable_sort(nodes, std::greater(), [&](const Capacity& each) {
    const auto found = free_devices.find(each.node);
    return found != free_devices.end() ? found->second : -1;
  });
  std::optional<std::vector<v1::Allocation>> allocations = place(spec, plan, free);
  if (!allocations) allocations = place(spec, plan, nodes);
  for (const v1::Allocation& allocation : allocations.value_or(std::vector<v1::Allocation>()))
    reserved_nodes_.insert(allocation.node());
}

void Scheduler::request_pass_at(int64_t time_ms) {
  next_pass_ms_ = std::min(next_pass_ms_.value_or(INT64_MAX), time_ms);
}

}  // namespace tlcoord
