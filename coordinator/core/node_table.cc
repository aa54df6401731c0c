#include "coordinator/core/node_table.h"

#include "common/base/address.h"
#include "common/base/error.h"
#include "common/base/text.h"

namespace tlcoord {

std::vector<Capacity> NodeTable::idle_capacities() const {
  std::vector<Capacity> capacities;
  for (const auto& [name, node] : by_name) {
    const v1::NodeInfo& info = node.record.info();
    if (node.record.lost() || info.leaving() || is_out_of_service(node.record)) continue;
    capacities.push_back({.node = name,
                          .incarnation = info.incarnation(),
                          .slots = info.cpu_slots(),
                          .cores = info.cpu_cores(),
                          .memory_bytes = info.memory_bytes(),
                          .gpus = {info.gpus().begin(), info.gpus().end()},
                          .why_no_gpus = info.why_no_gpus(),
                          .snapshot_bytes = info.snapshot_memory_bytes(),
                          .snapshot_address = snapshot_address(info),
                          .can_switch_user = info.can_switch_user()});
    std::erase_if(capacities.back().gpus,
                  [&record = node.record](const v1::Gpu& gpu) { return is_set_aside(record, gpu.id()); });
  }
  return capacities;
}

void NodeTable::set_drained(const std::string& name, bool is_drained, const std::string& reason,
                            Effects& effects) {
  v1::NodeRecord& node = named(name).record;
  node.set_drained(is_drained);
  node.set_reason(is_drained ? reason : "");
  if (!is_drained && !why_out_of_service(node).empty()) {
    node.clear_findings();
    node.clear_check();
  }
  ++capacity_version;
  effects.store_nodes.insert(name);
  effects.log.push_back(fmt::format("node {} {}", name, is_drained ? "drained" : "undrained"));
}

KnownNode& NodeTable::named(const std::string& name) {
  const auto found = by_name.find(name);
  if (found == by_name.end())
    throw InputError("there is no node '{}'; 'tlcoord nodes' lists them", printable(name));
  return found->second;
}

bool is_set_aside(const v1::NodeRecord& node, std::optional<int> gpu_id) {
  return std::ranges::any_of(node.findings(), [&](const v1::Finding& finding) {
    return finding.kind() == v1::Finding::FAULT &&
           (finding.has_gpu_id() ? finding.gpu_id() == gpu_id : !gpu_id);
  });
}

std::string why_out_of_service(const v1::NodeRecord& node) {
  std::vector<std::string> reasons;
  if (!node.reason().empty()) reasons.push_back(node.reason());
  for (const v1::Finding& finding : node.findings()) {
    if (finding.kind() == v1::Finding::FAULT) reasons.push_back("set aside: " + finding.text());
  }
  return join(reasons, "; ");
}

std::string snapshot_address(const v1::NodeInfo& node) {
  return HostPort{node.address(), node.snapshot_port()}.to_string();
}

}  // namespace tlcoord
