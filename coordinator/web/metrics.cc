#include "coordinator/web/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include "coordinator/core/job_status.h"

namespace tlcoord {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

Labels with(Labels labels, std::string name, std::string value) {
  labels.push_back({std::move(name), std::move(value)});
  return labels;
}

// Made afresh for each scrape, so that no series outlives its job or node.
class Page {
 public:
  // A name that ends in _total is a counter's.
  void add(const std::string& name, const char* help, const Labels& labels, double value) {
    const auto type =
        name.ends_with("_total") ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    prometheus::ClientMetric& metric = new_metric(name, help, type);
    metric.label = labels;
    metric.gauge.value = metric.counter.value = value;
  }

  prometheus::ClientMetric& new_metric(const std::string& name, const char* help,
                                       prometheus::MetricType type) {
    const auto [at, is_new] = index_.try_emplace(name, families_.size());
    if (is_new) families_.push_back({"tlcoord_" + name, help, type});
    return families_[at->second].metric.emplace_back();
  }

  std::string text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
  std::map<std::string, size_t> index_;
};

void add_nodes(Page& page, const v1::NodeList& nodes) {
  std::array<int, v1::NodeState_ARRAYSIZE> counts{};
  for (const v1::NodeStatus& node : nodes.nodes()) ++counts[node.state()];
  for (int state = 0; state < std::ssize(counts); ++state)
    page.add("nodes", "Nodes in each state.", {{"state", name_of(v1::NodeState(state))}}, counts[state]);
  for (const v1::NodeStatus& node : nodes.nodes()) {
    const v1::NodeInfo& info = node.info();
    const Labels own = {{"node", info.name()}};
    page.add("node_ready", "Whether the node takes work.", own, node.state() == v1::NODE_STATE_READY ? 1 : 0);
    page.add("node_cpu_slots", "CPU slots that the node offers.", own, info.cpu_slots());
    page.add("node_free_cpu_slots", "CPU slots that a new job could take.", own, node.free_cpu_slots());
    page.add("node_gpus", "GPUs that the node offers.", own, info.gpus_size());
    page.add("node_free_gpus", "GPUs that a new job could take.", own, node.free_gpu_ids_size());
    page.add("node_memory_bytes", "The node's memory.", own, info.memory_bytes());
    page.add("node_snapshot_bytes", "Memory that whole snapshots take.", own, node.snapshot_bytes());
  }
}

void add_queue(Page& page, const Cluster& cluster) {
  std::array<int, v1::JobState_ARRAYSIZE> counts{};
  int64_t waiting = 0;
  int64_t wanted = 0;
  for (const auto& [sequence, job] : cluster.jobs()) {
    ++counts[job.record().state()];
    if (!job.is_waiting()) continue;
    ++waiting;
    wanted += possible_sizes(job.spec()).back();
  }
  for (int state = 0; state < std::ssize(counts); ++state)
    page.add("jobs", "Jobs in each state.", {{"state", name_of(v1::JobState(state))}}, counts[state]);
  page.add("queued_jobs", "Jobs that wait to start, or to start again.", {}, waiting);
  page.add("queued_ranks", "The least ranks that all waiting jobs need.", {}, wanted);
}

void add_owners(Page& page, const Cluster& cluster, const UseByOwner& uses) {
  struct Owner {
    Devices held;
    int waiting = 0;
  };
  std::map<std::string, Owner> owners;
  for (const auto& [sequence, job] : cluster.jobs()) {
    Owner& owner = owners[job.record().owner()];
    owner.held.gpus += devices_held(job.record()).gpus;
    owner.held.cpu_slots += devices_held(job.record()).cpu_slots;
    owner.waiting += job.is_waiting() ? 1 : 0;
  }
  for (const auto& [name, owner] : owners) {
    const Labels own = {{"owner", name}};
    const v1::Use use = uses.contains(name) ? uses.at(name) : v1::Use();
    page.add("owner_gpus", "GPUs that the owner's jobs hold.", own, owner.held.gpus);
    page.add("owner_cpu_slots", "CPU slots that the owner's jobs hold.", own, owner.held.cpu_slots);
    page.add("owner_queued_jobs", "The owner's jobs that wait.", own, owner.waiting);
    page.add("owner_gpu_seconds_total", "GPUs times the time for which they were held.", own,
             use.gpu_seconds());
    page.add("owner_cpu_slot_seconds_total", "The same for CPU slots.", own, use.cpu_slot_seconds());
    if (cluster.quotas().contains(name))
      page.add("owner_quota_gpus", "The owner's quota.", own, cluster.quotas().at(name));
  }
}

void add_tally(Page& page, const Tally& tally) {
  for (int cause = 0; cause < std::ssize(tally.failures); ++cause) {
    page.add("failures_total", "Failed attempts, by root cause.", {{"cause", name_of(v1::Cause(cause))}},
             tally.failures[cause]);
  }
  page.add("restarts_total", "Restarts after a failure.", {}, tally.restarts);
  auto& histogram = page.new_metric("recovery_seconds",
                                    "From the news of a failure until the next finished step, or until all "
                                    "ranks run if the job reports no steps.",
                                    prometheus::MetricType::Histogram)
                        .histogram;
  histogram = {tally.recoveries, tally.recovery_seconds};
  for (size_t i = 0; i < Tally::kRecoveryBounds.size(); ++i)
    histogram.bucket.push_back({tally.recoveries_within[i], Tally::kRecoveryBounds[i]});
}

void add_communication(Page& page, const Labels& own, const v1::Counters& counters) {
  page.add("job_communications_total", "Collectives, sends and receives.", own, counters.communications());
  page.add("job_communicated_bytes_total", "Their payloads.", own, counters.bytes_communicated());
  page.add("job_communication_seconds_total", "Their time.", own, counters.communication_seconds());
  page.add("job_gradient_syncs_total", "Buckets of gradients summed.", own, counters.gradient_syncs());
  page.add("job_bandwidth_bytes_per_second", "A rank's payloads over their time, so far.", own,
           bandwidth_of(counters));
  for (const auto& [part, seconds] : {std::pair{"compute", counters.compute_seconds()},
                                      {"communication", counters.exposed_seconds()},
                                      {"bubble", counters.bubble_seconds()}}) {
    page.add("job_step_seconds_total", "Where the steps' time went, summed over ranks.",
             with(own, "part", part), seconds);
  }
}

void add_job(Page& page, const Sample& job) {
  const Labels own = {{"job_id", job.id}, {"job_name", job.name}};  // "job" is Prometheus's own
  const v1::Progress& progress = job.progress;
  const double is_running = job.state == v1::JOB_STATE_RUNNING ? 1 : 0;
  page.add("job_state", "1, with the job's state as a label.", with(own, "state", name_of(job.state)), 1);
  page.add("job_ranks", "Ranks that hold slots.", own, job.world_size);
  page.add("job_restarts_total", "The job's restarts after a failure.", own, job.restarts);
  if (job.recovery_seconds)
    page.add("job_recovery_seconds", "The job's latest recovery.", own, *job.recovery_seconds);
  page.add("job_step", "The last finished step.", own, progress.step());
  if (progress.has_loss()) page.add("job_loss", "That step's loss.", own, progress.loss());
  if (progress.has_validation_loss())
    page.add("job_validation_loss", "The latest validation loss.", own, progress.validation_loss());
  if (const v1::RoutingStats& routing = progress.routing(); progress.has_routing()) {
    page.add("job_aux_loss", "The routers' auxiliary loss in that step.", own, routing.aux_loss());
    page.add("job_max_expert_load", "The busiest expert's tokens over an even share.", own,
             routing.max_expert_load());
    page.add("job_min_expert_load", "The idlest expert's tokens over an even share.", own,
             routing.min_expert_load());
  }
  page.add("job_tokens_per_second", "Throughput over recent steps.", own,
           is_running * progress.tokens_per_second());
  if (job.utilisation)
    page.add("job_mfu_ratio", "Model FLOPs over the devices' nominal peak.", own,
             is_running * *job.utilisation);
  page.add("job_resident_memory_bytes", "Host memory of the rank with the most.", own, job.resident_bytes);
  if (job.device_bytes > 0) {
    page.add("job_device_memory_bytes", "Arenas of the rank with the most.", own, job.device_bytes);
    page.add("job_load_imbalance_ratio", "The most compute time over the mean, less 1.", own,
             job.load_imbalance);
  }
  if (job.device_bytes > 0 || progress.counters().communications() > 0)
    add_communication(page, own, progress.counters());
}

}  // namespace

std::string render_metrics(Coordinator& coordinator, Monitor& monitor) {
  Page page;
  add_nodes(page, coordinator.read([](const Cluster& cluster) { return cluster.nodes(); }));
  coordinator.read([&](const Cluster& cluster) { add_queue(page, cluster); });
  const UseByOwner uses = coordinator.use_by_owner();
  coordinator.read([&](const Cluster& cluster) { add_owners(page, cluster, uses); });
  add_tally(page, coordinator.tally());
  for (const Sample& job : monitor.latest_samples()) add_job(page, job);
  return page.text();
}

}  // namespace tlcoord
