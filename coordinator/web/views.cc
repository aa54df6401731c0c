#include "coordinator/web/views.h"

#include "common/plan/mesh.h"
#include "common/plan/settings.h"
#include "common/spec/job_text.h"
#include "coordinator/core/job_status.h"
#include "coordinator/core/status_json.h"
#include "proto/job/command.proto.h"
#include "proto/job/monitoring.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kFinishedJobsShown = 100;
constexpr int kFailuresShown = 50;
constexpr int64_t kLogBytesShown = 64 << 10;

OrderedJson summary_of(const Job& job) {
  const v1::JobRecord& record = job.record();
  const v1::Progress& progress = record.progress();
  return {{"id", job.id()},
          {"name", job.spec().name()},
          {"owner", record.owner()},
          {"state", name_of(record.state())},
          {"is_waiting", job.is_waiting()},
          {"reason", record.reason()},
          {"priority", job.spec().priority()},
          {"world_size", record.has_attempt() ? record.attempt().ranks_size() : world_size(job.spec())},
          {"step", progress.step()},
          {"steps", steps_of(record)},
          {"loss", progress.has_loss() ? progress.loss() : NAN},
          {"epoch", progress.has_epoch() ? progress.epoch() : NAN},
          {"tokens_per_second", progress.tokens_per_second()},
          {"restarts", record.restarts()}};
}

// What jobs use of a node. It cannot be derived from what is free, since a drained node has nothing free.
struct Use {
  int cpu_slots = 0;
  std::vector<int> gpu_ids;
};

void add_use(const Job& job, std::map<std::string, Use>& uses) {
  for (const v1::Allocation& allocation : job.record().attempt().allocations()) {
    if (!allocation.lost_reason().empty()) continue;
    Use& use = uses[allocation.node()];
    use.gpu_ids.insert(use.gpu_ids.end(), allocation.gpu_ids().begin(), allocation.gpu_ids().end());
    if (allocation.gpu_ids().empty())
      use.cpu_slots += allocation.rank_count() * allocation.threads_per_rank();
  }
}

// The seconds of a mean step of this attempt, for a mean rank of each stage.
OrderedJson step_time_of(const v1::JobRecord& record) {
  const Mesh mesh = Mesh::of(record.plan());
  std::vector<std::array<double, 3>> stages(mesh.size(Axis::kPp));
  for (const v1::RankReport& rank : record.attempt().ranks()) {
    const v1::Counters& counters = rank.progress().counters();
    if (counters.steps() == 0) return OrderedJson::array();
    const double count = 1.0 * counters.steps() * mesh.size() / mesh.size(Axis::kPp);
    auto& [compute, communication, bubble] = stages[mesh.coordinate_of(rank.rank())[Axis::kPp]];
    compute += counters.compute_seconds() / count;
    communication += counters.exposed_seconds() / count;
    bubble += counters.bubble_seconds() / count;
  }
  return stages;
}

OrderedJson details_of(const Cluster& cluster, const Job& job) {
  const Sample sample = take_sample(cluster, job);
  return {{"is_monitored", !job.spec().monitoring().disabled()},
          {"command", std::vector(job.spec().command().words().begin(), job.spec().command().words().end())},
          {"precision", job.record().plan().has_architecture() ? precision_name(job.record().plan()) : ""},
          {"utilisation", sample.utilisation.value_or(NAN)},
          {"bandwidth", bandwidth_of(sample.progress.counters())},
          {"device_memory", sample.device_bytes},
          {"resident_memory", sample.resident_bytes},
          {"failure_count", job.record().failures_size()},
          {"step_time", job.record().has_attempt() ? step_time_of(job.record()) : OrderedJson::array()}};
}

}  // namespace

OrderedJson view_cluster(Coordinator& coordinator) {
  OrderedJson active = OrderedJson::array();
  OrderedJson finished = OrderedJson::array();
  size_t finished_count = 0;
  std::map<std::string, Use> uses;
  OrderedJson nodes = json_of(coordinator.read([&](const Cluster& cluster) {
    for (auto at = cluster.jobs().rbegin(); at != cluster.jobs().rend(); ++at) {
      if (at->second.holds_slots()) add_use(at->second, uses);
      if (!at->second.is_over()) active.push_back(summary_of(at->second));
      if (at->second.is_over() && ++finished_count <= kFinishedJobsShown)
        finished.push_back(summary_of(at->second));
    }
    return cluster.nodes();
  }));
  for (OrderedJson& node : nodes) {
    const Use& use = uses[node["name"]];
    node.update(OrderedJson{{"used_cpu_slots", use.cpu_slots}, {"used_gpu_ids", use.gpu_ids}});
  }
  return {{"nodes", nodes}, {"active", active}, {"finished", finished}, {"finished_count", finished_count}};
}

OrderedJson view_job(Coordinator& coordinator, Monitor& monitor, const std::string& job) {
  OrderedJson details;
  v1::Job spec;
  v1::JobStatus status = coordinator.read([&](const Cluster& cluster) {
    details = details_of(cluster, cluster.job(job));
    spec = cluster.job(job).spec();
    return status_of(cluster.job(job).record());
  });
  status.mutable_failures()->DeleteSubrange(0, std::max(0, status.failures_size() - kFailuresShown));
  OrderedJson view = json_of(status);
  view.update(details);
  view["settings"] = job_settings(spec);
  view["history"] = monitor.history_of(status.id()).to_json();
  return view;
}

OrderedJson view_run(Coordinator& coordinator, Monitor& monitor, const std::string& job) {
  v1::Job spec;
  OrderedJson view = coordinator.read([&](const Cluster& cluster) {
    spec = cluster.job(job).spec();
    return summary_of(cluster.job(job));
  });
  view["settings"] = job_settings(spec);
  view["history"] = monitor.history_of(view["id"]).to_json();
  return view;
}

OrderedJson view_log(Coordinator& coordinator, const std::string& job, int attempt, int rank) {
  const std::string id = coordinator.read([&](const Cluster& cluster) { return cluster.job(job).id(); });
  return {{"output", coordinator.logs().tail(id, {attempt, rank, false}, kLogBytesShown)},
          {"errors", coordinator.logs().tail(id, {attempt, rank, true}, kLogBytesShown)}};
}

}  // namespace tlcoord
