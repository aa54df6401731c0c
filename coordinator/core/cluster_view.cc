#include "coordinator/core/cluster_view.h"

#include <algorithm>

#include <unordered_map>
#include "common/plan/snapshots.h"
#include "coordinator/core/resume_point.h"
#include "coordinator/core/root_cause.h"
#include "coordinator/core/usage.h"
#include "proto/errand.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

using CapacityByNode = std::unordered_map<std::string_view, Capacity*>;

bool has_holder(const auto& shards, const std::string& node) {
  return std::ranges::any_of(shards,
                             [&](const v1::ShardLocation& each) { return each.holder().node() == node; });
}

// Snapshots outlive an attempt, so their reservation also counts while the job waits to restart.
void subtract_snapshots(const Job& job, bool has_ranks, const CapacityByNode& capacities) {
  for (const auto& reserved : job.record().attempt().host_memory().snapshot_bytes()) {
    if (!capacities.contains(reserved.first)) continue;
    Capacity& capacity = *capacities.at(reserved.first);
    capacity.snapshot_bytes -= reserved.second;
    if (has_ranks) capacity.memory_bytes -= reserved.second;
  }
}

// Of the allocation's first `ranks`.
void subtract_devices(const v1::Allocation& allocation, int ranks, int64_t host_bytes_each,
                      Capacity& capacity) {
  capacity.memory_bytes -= ranks * host_bytes_each;
  if (allocation.gpu_ids().empty()) {  // ranks on GPUs take no CPU slots
    capacity.slots -= ranks * allocation.threads_per_rank();
    capacity.cores -= ranks * allocation.threads_per_rank();
    return;
  }
  const std::span ids(allocation.gpu_ids().data(), ranks);
  std::erase_if(capacity.gpus, [&](const v1::Gpu& gpu) { return std::ranges::count(ids, gpu.id()) > 0; });
}

void subtract_ranks(const v1::JobRecord& record, const v1::Allocation& allocation, int kept_ranks,
                    Capacity& capacity) {
  const int ranks = std::min(allocation.rank_count(), kept_ranks - allocation.first_rank());
  if (ranks <= 0) return;
  const auto& staging_bytes = record.attempt().host_memory().staging_bytes();
  if (staging_bytes.contains(capacity.node)) capacity.memory_bytes -= staging_bytes.at(capacity.node);
  for (int rank = allocation.first_rank(); rank < allocation.first_rank() + ranks; ++rank)
    capacity.memory_bytes -= record.attempt().ranks(rank).spare().resident_bytes();
  subtract_devices(allocation, ranks, host_bytes_per_rank(record.job(), record.plan()), capacity);
}

}  // namespace

void subtract_allocations(const v1::Job& job, const v1::Plan& plan,
                          const std::vector<v1::Allocation>& allocations, std::vector<Capacity>& capacities) {
  for (const v1::Allocation& allocation : allocations) {
    const auto capacity = std::ranges::find(capacities, allocation.node(), &Capacity::node);
    if (capacity != capacities.end())
      subtract_devices(allocation, allocation.rank_count(), host_bytes_per_rank(job, plan), *capacity);
  }
}

// No plan gives the size of a user program's snapshots, so they count at the size that the worker reports.
int64_t ClusterView::program_snapshot_bytes(const std::string& name, const Job* ignored_job) const {
  int64_t bytes = 0;
  for (const v1::SnapshotShard& shard : node(name).snapshots) {
    const Job* job = find_job_in(jobs_, shard.attempt().job());
    if (job != nullptr && job != ignored_job && job->task().runs_user_program) bytes += shard.bytes();
  }
  return bytes;
}

std::vector<Capacity> ClusterView::free_capacities(const Job* ignored_job) const {
  std::vector<Capacity> capacities = future_capacities(ignored_job, {});
  for (Capacity& capacity : capacities) {
    const std::optional<v1::Errand>& check = node(capacity.node).check.errand;
    if (!check) continue;
    for (const v1::CheckOrders::Gpu& tested : check->check().gpus())
      std::erase_if(capacity.gpus,
                    [&](const v1::Gpu& gpu) { return gpu.id() == tested.id() && !tested.is_in_use(); });
  }
  return capacities;
}

std::vector<Capacity> ClusterView::future_capacities(const Job* ignored_job, const Releases& releases) const {
  std::vector<Capacity> capacities = idle_capacities();
  std::erase_if(capacities, [&](const Capacity& capacity) {
    return !node(capacity.node).connected || node_info(capacity.node).awaits_restart();
  });
  CapacityByNode by_node;
  for (Capacity& capacity : capacities) {
    by_node.emplace(capacity.node, &capacity);
    const int64_t bytes = program_snapshot_bytes(capacity.node, ignored_job);
    capacity.snapshot_bytes -= bytes;
    capacity.memory_bytes -= bytes;
  }
  for (const auto& [sequence, job] : engaged_) {
    if (job == ignored_job || job->is_over()) continue;
    int kept_ranks = job->holds_slots() ? job->record().attempt().ranks_size() : 0;
    if (releases.contains(job)) kept_ranks = releases.at(job);
    subtract_snapshots(*job, kept_ranks > 0, by_node);
    for (const v1::Allocation& allocation : job->record().attempt().allocations()) {
      if (by_node.contains(allocation.node()) && allocation.lost_reason().empty())
        subtract_ranks(job->record(), allocation, kept_ranks, *by_node.at(allocation.node()));
    }
  }
  return capacities;
}

std::vector<v1::Allocation> ClusterView::allocations_on(const std::string& name) const {
  std::vector<v1::Allocation> found;
  for (const auto& [sequence, job] : engaged_) {
    if (const v1::Allocation* allocation = job->live_allocation_on(node_info(name)))
      found.push_back(*allocation);
  }
  return found;
}

std::vector<v1::Holder> ClusterView::holders_for(const v1::Job& job) const {
  constexpr int kMostJobsNamed = 3;
  constexpr size_t kMostHolders = 10;
  std::map<std::string, v1::Holder> by_owner;
  for (const auto& [sequence, other] : engaged_) {
    int devices = 0;
    for (const v1::Allocation& allocation : other->record().attempt().allocations()) {
      if (!other->holds_slots() || !allows_node(job, allocation.node())) continue;
      devices += job.resources().device() == v1::DEVICE_CUDA ? devices_in(allocation).gpus
                                                             : devices_in(allocation).cpu_slots;
    }
    if (devices == 0) continue;
    v1::Holder& holder = by_owner[other->record().owner()];
    holder.set_owner(other->record().owner());
    holder.set_devices(holder.devices() + devices);
    if (holder.jobs_size() < kMostJobsNamed) holder.add_jobs(other->id());
  }
  std::vector<v1::Holder> holders;
  for (const auto& [owner, holder] : by_owner) holders.push_back(holder);
  std::ranges::stable_sort(holders, std::greater(), &v1::Holder::devices);
  holders.resize(std::min(holders.size(), kMostHolders));
  return holders;
}

std::vector<std::string> ClusterView::drained_nodes(const v1::Job& job) const {
  std::vector<std::string> names;
  for (const auto& [name, known] : nodes_.by_name) {
    if (allows_node(job, name) && (known.record.drained() || !why_out_of_service(known.record).empty()) &&
        !known.record.lost())
      names.push_back(name);
  }
  return names;
}

std::vector<const KnownNode*> ClusterView::errand_runners(const Job& job) const {
  std::vector<const KnownNode*> runners;
  for (const auto& [name, known] : nodes_.by_name) {
    const v1::NodeInfo& info = known.record.info();
    if (known.connected && !info.leaving() && !info.awaits_restart() &&
        may_use(job.spec(), name, info.can_switch_user()))
      runners.push_back(&known);
  }
  std::stable_partition(runners.begin(), runners.end(),
                        [](const KnownNode* runner) { return !is_out_of_service(runner->record); });
  return runners;
}

std::map<std::string, int> ClusterView::errands_by_node() const {
  std::map<std::string, int> counts;
  for (const auto& [sequence, job] : engaged_) {
    if (job->record().has_errand()) ++counts[job->record().errand().node()];
  }
  return counts;
}

std::vector<v1::ShardLocation> ClusterView::newest_snapshot(const Job& job) const {
  const v1::JobRecord& record = job.record();
  const v1::SnapshotLease lease = job.snapshot_lease(cluster_id_);
  std::vector<v1::ShardLocation> shards;
  for (const auto& [name, known] : nodes_.by_name) {
    for (const v1::SnapshotShard& shard : known.snapshots) {
      const bool has_diverged = record.first_bad_step() != 0 && shard.step() >= record.first_bad_step();
      if (!known.connected || !is_kept(shard, lease) || has_diverged) continue;
      v1::ShardLocation& location = shards.emplace_back();
      *location.mutable_shard() = shard;
      location.mutable_holder()->set_node(name);
      location.mutable_holder()->set_address(snapshot_address(known.record.info()));
    }
  }
  // Avoid workers that are shutting down, unless only they have the newest step and no checkpoint has it.
  const std::vector<v1::ShardLocation> newest = newest_complete_snapshot(shards);
  std::erase_if(shards,
                [&](const v1::ShardLocation& each) { return node_info(each.holder().node()).leaving(); });
  const std::vector<v1::ShardLocation> staying = newest_complete_snapshot(shards);
  const bool is_as_new = !staying.empty() && staying[0].shard().step() == newest[0].shard().step();
  return is_as_new || record.is_snapshot_saved() ? staying : newest;
}

std::optional<std::string> ClusterView::unreachable_snapshot_holder(const Job& job) const {
  const v1::AttemptRecord& attempt = job.record().attempt();
  if (job.record().is_snapshot_saved() || !has_checkpoints(job.spec())) return std::nullopt;
  const bool may_have_any = !attempt.host_memory().snapshot_bytes().empty() || !attempt.resume_from().empty();
  const auto is_of_job = [&](const v1::SnapshotShard& shard) { return shard.attempt().job() == job.id(); };
  for (const auto& [name, known] : nodes_.by_name) {
    if (known.connected || known.record.lost()) continue;
    const bool has_not_reported = known.report_sequence == 0;
    if (attempt.host_memory().snapshot_bytes().contains(name) || has_holder(attempt.resume_from(), name) ||
        std::ranges::any_of(known.snapshots, is_of_job) || (has_not_reported && may_have_any))
      return name;
  }
  return std::nullopt;
}

bool ClusterView::needs_shards_on(const Job& job, const std::string& name) const {
  const v1::JobRecord& record = job.record();
  if (job.holds_slots()) {
    // A user program counts as running as soon as it starts, but reads the snapshot only later.
    const bool has_resumed = record.state() == v1::JOB_STATE_RUNNING &&
                             (!job.task().runs_user_program || has_stepped(record.attempt()));
    return !has_resumed && has_holder(record.attempt().resume_from(), name);
  }
  if (record.errand().node() == name || has_holder(record.errand().save().snapshots().resume_from(), name))
    return true;
  if (record.is_snapshot_saved()) return false;
  return unreachable_snapshot_holder(job) || has_holder(newest_snapshot(job), name);
}

}  // namespace tlcoord
