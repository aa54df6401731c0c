// The part of Cluster that decides which waiting job starts where.

#include <algorithm>

#include "common/base/address.h"
#include "common/base/units.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/plan/snapshots.h"
#include "coordinator/core/cluster.h"
#include "coordinator/core/resume_point.h"

namespace tlcoord {
namespace {

std::string snapshot_address(const v1::NodeInfo& node) {
  return HostPort{node.address(), node.snapshot_port()}.to_string();
}

}  // namespace

std::vector<Room> Cluster::idle_rooms() const {
  std::vector<Room> rooms;
  for (const auto& [name, node] : nodes_) {
    const v1::NodeInfo& info = node.record.info();
    if (!node.record.lost() && !info.leaving() && !node.record.drained())
      rooms.push_back({name,
                       info.incarnation(),
                       info.cpu_slots(),
                       info.cpu_cores(),
                       info.memory_bytes(),
                       {info.gpus().begin(), info.gpus().end()},
                       info.why_no_gpus(),
                       info.snapshot_memory_bytes(),
                       snapshot_address(info)});
  }
  return rooms;
}

std::vector<Room> Cluster::free_rooms(const Job* but_for) const {
  std::vector<Room> rooms = idle_rooms();
  std::erase_if(rooms, [&](const Room& room) { return !nodes_.at(room.node).connected; });
  std::map<std::string_view, Room*> by_name;
  for (Room& room : rooms) by_name[room.node] = &room;
  for (const Job* job : active_) {
    if (job == but_for || job->is_over()) continue;
    // Between attempts too, since its snapshots are still there.
    const v1::HostMemory& host = job->record().attempt().host_memory();
    for (const auto& node : host.snapshot_bytes()) {
      if (!by_name.contains(node.first)) continue;
      by_name[node.first]->snapshot_bytes -= node.second;
      if (job->holds_slots()) by_name[node.first]->memory_bytes -= node.second;
    }
    if (!job->holds_slots()) continue;
    for (const v1::Share& share : job->record().attempt().shares()) {
      if (!by_name.contains(share.node()) || !share.lost_reason().empty()) continue;
      Room& room = *by_name[share.node()];
      if (host.staging_bytes().contains(room.node)) room.memory_bytes -= host.staging_bytes().at(room.node);
      std::erase_if(room.gpus, [&](const v1::Gpu& gpu) {
        return std::count(share.gpu_ids().begin(), share.gpu_ids().end(), gpu.id()) > 0;
      });
      room.memory_bytes -= host_bytes_of(share, job->record().plan());
      if (!share.gpu_ids().empty()) continue;
      room.slots -= share.rank_count() * share.threads_per_rank();
      room.cores -= share.rank_count() * share.threads_per_rank();
    }
  }
  return rooms;
}

std::vector<v1::ShardLocation> Cluster::snapshots_of(const Job& job) const {
  const v1::SnapshotLease lease = job.snapshot_lease(id_);
  std::vector<v1::ShardLocation> locations;
  for (const auto& [name, node] : nodes_) {
    for (const v1::SnapshotShard& shard : node.snapshots) {
      if (!node.connected || !is_kept(shard, lease)) continue;
      v1::ShardLocation& location = locations.emplace_back();
      *location.mutable_shard() = shard;
      location.mutable_holder()->set_node(name);
      location.mutable_holder()->set_address(snapshot_address(node.record.info()));
    }
  }
  return locations;
}

void Cluster::schedule(Time now, Effects& effects) {
  for (Job* job : active_) {
    review_failure(*job, now, effects);
    if (!job->is_over()) continue;
    job->note_finish(now, effects);
    finished_.emplace(unix_ms(now), job->record().sequence());
  }
  std::erase_if(active_, [](const Job* job) { return job->is_over(); });
  schedule_at_ms_.reset();
  std::vector<Job*> waiting = active_;
  std::erase_if(waiting, [](const Job* job) { return !job->is_waiting(); });
  if (waiting.empty()) return grow_elastic_jobs(effects);
  std::stable_sort(waiting.begin(), waiting.end(),
                   [](const Job* a, const Job* b) { return a->spec().priority() > b->spec().priority(); });

  const std::vector<Room> idle = idle_rooms();
  std::set<std::string> reserved;
  for (Job* job : waiting) {
    const v1::Job spec = job->record().has_plan() ? job->spec() : with_device_for(job->spec(), idle);
    if (job->needs_config()) {
      job->wait("waiting for a worker to read the model's config.json");
      if (const Node* reader = config_reader_for(*job)) effects.send_to.insert(reader->record.info().name());
    } else if (!place(spec, 0, idle)) {
      job->wait("waiting for workers: it " + describe_shortage(spec, idle, "have"));
    } else {
      try_to_start(*job, idle, reserved, now, effects);
    }
  }
  if (std::none_of(waiting.begin(), waiting.end(), [](const Job* job) { return job->is_waiting(); }))
    grow_elastic_jobs(effects);
}

// One at a time, since each counts on the same free room.
void Cluster::grow_elastic_jobs(Effects& effects) {
  for (Job* job : active_) {
    const int size = job->record().attempt().ranks_size();
    if (size == world_size(job->spec())) continue;
    const std::vector<Room> free = free_rooms(job);
    const std::vector<v1::Share> shares = place_attempt(job->spec(), job->record().plan(), free, free).shares;
    const int larger = shares.empty() ? 0 : ranks_in(shares);
    if (larger > size) return job->move(fmt::format("it can grow to {} ranks", larger), effects);
  }
}

// One that may yet bring a snapshot, as just after the coordinator's own restart.
std::optional<std::string> Cluster::absent_holder(const Job& job) const {
  const v1::AttemptRecord& attempt = job.record().attempt();
  std::set<std::string> holders;
  for (const auto& node : attempt.host_memory().snapshot_bytes()) holders.insert(node.first);
  for (const v1::ShardLocation& location : attempt.resume_from()) holders.insert(location.holder().node());
  for (const std::string& name : holders) {
    if (!nodes_.at(name).connected && !nodes_.at(name).record.lost()) return name;
  }
  return std::nullopt;
}

bool Cluster::start_at(const Placement& placement, Job& job, Time now, Effects& effects) {
  const std::vector<v1::ShardLocation> snapshot =
      newest_covered(snapshots_of(job), placement.plan.tp() * placement.plan.pp());
  if (const auto holder = absent_holder(job); holder && snapshot.empty()) {
    job.wait(fmt::format("waiting to hear from {}, which may hold its snapshot", *holder));
    return false;
  }
  job.start({placement, snapshot, make_key_()}, now, effects);
  return true;
}

// A job that must wait for others reserves the nodes that it would use, so that later jobs cannot starve it.
void Cluster::try_to_start(Job& job, const std::vector<Room>& idle, std::set<std::string>& reserved, Time now,
                           Effects& effects) {
  try {
    if (!job.record().has_plan()) job.settle(idle, effects);
  } catch (const JobError& error) {
    job.wait(fmt::format("waiting for workers: {}", error.what()));
    return;
  }
  const v1::Plan& plan = job.record().plan();
  const std::vector<Room> free = free_rooms(&job);
  std::vector<Room> unreserved = free;
  std::erase_if(unreserved, [&](const Room& room) { return reserved.contains(room.node); });
  if (job.is_backing_off(now)) {
    schedule_at_ms_ = std::min(schedule_at_ms_.value_or(INT64_MAX), job.record().not_before_ms());
    job.wait(fmt::format("backing off, since {} attempts in a row failed with no progress",
                         job.record().fruitless_failures()));
  } else if (const Placement placement = place_attempt(job.spec(), plan, unreserved, free);
             !placement.shares.empty()) {
    if (start_at(placement, job, now, effects)) return;
  } else if (!placement.host.why_no_snapshots.empty()) {
    // It reserves no nodes meanwhile: the room may be held by a later job that is waiting to restart on them.
    return job.wait("waiting for room for snapshots: " + placement.host.why_no_snapshots);
  } else if (place(job.spec(), plan, free)) {
    job.wait("waiting behind a job that is older or has a higher priority");
  } else if (place(job.spec(), 0, free)) {
    job.wait(fmt::format("waiting for memory: a rank needs {}", describe_needs(plan)));
  } else {
    job.wait(fmt::format("waiting for {}: it {}", is_on_gpus(plan) ? "GPUs" : "slots",
                         describe_shortage(job.spec(), free, "can spare")));
  }
  for (const v1::Share& share : place(job.spec(), plan, idle).value_or(std::vector<v1::Share>()))
    reserved.insert(share.node());
}

}  // namespace tlcoord
