// Draining, checking, removing and listing nodes.

#include "common/base/text.h"
#include "common/spec/job_check.h"
#include "coordinator/core/cluster.h"

namespace tlcoord {
namespace {

constexpr size_t kMaxReasonBytes = 500;

v1::NodeState state_of(const v1::NodeRecord& node) {
  if (node.lost()) return v1::NODE_STATE_LOST;
  const bool takes_work = !node.info().leaving() && !node.info().awaits_restart() && !is_out_of_service(node);
  return takes_work ? v1::NODE_STATE_READY : v1::NODE_STATE_DRAINING;
}

}  // namespace

void Cluster::drain(const v1::DrainRequest& request, Time now, Effects& effects) {
  if (request.reason().size() > kMaxReasonBytes)
    throw InputError("--reason is over the limit of {} bytes", kMaxReasonBytes);
  nodes_.set_drained(request.node(), request.drained(), one_line(request.reason()), effects);
  for (const auto& [sequence, job] : engaged_) {
    if (request.drained() && (request.is_forced() || is_restartable(job->spec())))
      job->leave_node(node(request.node()).info(), fmt::format("{} is being drained", request.node()),
                      effects);
  }
  schedule(now, effects);
}

void Cluster::remove_nodes(const v1::NodesRequest& request, Time now, Effects& effects) {
  for (const std::string& name : request.nodes()) {
    if (!nodes_.named(name).record.lost())
      throw InputError(
          "the worker on {0} would only join again; run 'tlcoord drain {0}', stop the worker, and then "
          "remove the node",
          name);
  }
  for (const std::string& name : request.nodes()) {
    nodes_.by_name.erase(name);
    effects.forget_nodes.insert(name);
    effects.log.push_back(fmt::format("node {} removed", name));
  }
  schedule(now, effects);
}

std::vector<std::string> Cluster::check(const v1::NodesRequest& request, Time now, Effects& effects) {
  std::vector<std::string> names(request.nodes().begin(), request.nodes().end());
  for (const std::string& name : names) nodes_.named(name);
  for (const auto& [name, known] : nodes_.by_name) {
    if (request.nodes().empty()) names.push_back(name);
  }
  if (names.empty()) throw InputError("the cluster has no node to check; start a worker");
  for (const std::string& name : names) {
    if (KnownNode& known = nodes_.named(name); why_no_check(known).empty())
      HealthChecks::want(known, CheckReason::kRequest);
  }
  schedule(now, effects);
  return names;
}

bool Cluster::has_checked(const std::vector<std::string>& names) const {
  const std::set<std::string> asked(names.begin(), names.end());
  return std::ranges::none_of(nodes_.by_name, [&](const auto& entry) {
    const NodeCheck& check = entry.second.check;
    const bool is_witness = (check.errand ? check.reason : check.wanted) == CheckReason::kWitness;
    return !check.is_idle() && (is_witness || asked.contains(entry.first)) &&
           why_no_check(entry.second).empty();
  });
}

v1::NodeList Cluster::check_results(const std::vector<std::string>& names) const {
  const v1::NodeList all = nodes();
  v1::NodeList list;
  for (const v1::NodeStatus& each : all.nodes()) {
    if (std::ranges::count(names, each.info().name()) == 0) continue;
    v1::NodeStatus& status = *list.add_nodes() = each;
    const KnownNode& known = nodes_.by_name.at(each.info().name());
    if (const std::string problem = why_no_check(known); !problem.empty()) {
      v1::Finding& finding = *status.add_findings();
      finding.set_kind(v1::Finding::DOUBT);
      finding.set_text("it could not be checked: " + problem);
    } else {
      *status.mutable_check() = known.record.check();
      *status.mutable_findings() = known.record.findings();
    }
  }
  return list;
}

void Cluster::conclude_checks(Time now, Effects& effects) {
  const HealthChecks::Outcome outcome = HealthChecks::conclude(nodes_, now, effects);
  for (const auto& [name, suspected_by] : outcome.faulty) {
    for (const auto& [sequence, job] : engaged_) job->note_fault(node(name), false, effects);
    if (const Job* job = find_job(suspected_by)) change(*job).note_fault(node(name), true, effects);
  }
  if (outcome.has_changed) schedule(now, effects);
}

v1::NodeList Cluster::nodes() const {
  std::map<std::string, Capacity> free;
  for (const Capacity& capacity : view().future_capacities(nullptr, {})) free[capacity.node] = capacity;
  v1::NodeList list;
  for (const auto& [name, known] : nodes_.by_name) {
    v1::NodeStatus& status = *list.add_nodes();
    *status.mutable_info() = known.record.info();
    status.set_state(state_of(known.record));
    status.set_is_connected(known.connected);
    status.set_reason(why_out_of_service(known.record));
    status.set_is_being_checked(!known.check.is_idle() && why_no_check(known).empty());
    for (const v1::SnapshotShard& shard : known.snapshots)
      status.set_snapshot_bytes(status.snapshot_bytes() + shard.bytes());
    status.set_free_cpu_slots(free[name].slots);
    for (const v1::Gpu& gpu : free[name].gpus) status.add_free_gpu_ids(gpu.id());
  }
  return list;
}

}  // namespace tlcoord
