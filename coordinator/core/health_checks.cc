#include "coordinator/core/health_checks.h"

#include <algorithm>

#include "common/base/text.h"
#include "coordinator/core/check_findings.h"

namespace tlcoord {
namespace {

constexpr int kPassesToReturn = 3;
constexpr int64_t kFirstRetestMs = 30'000;
constexpr int kMostRetestDoublings = 4;
constexpr int64_t kLongestCheckMs = 600'000;     // its own limits are shorter, so this means that it hangs
constexpr int64_t kResultStaysOpenMs = 900'000;  // to what other nodes' results say about it
constexpr int kMostPeers = 8;
constexpr int kWitnesses = 2;

bool can_be_checked(const KnownNode& node) { return why_no_check(node).empty(); }

bool is_fault(const v1::Finding& finding) { return finding.kind() == v1::Finding::FAULT; }
bool has_fault(const v1::NodeRecord& node) { return std::ranges::any_of(node.findings(), is_fault); }

bool has_like(const auto& findings, const v1::Finding& wanted, v1::Finding::Kind kind) {
  return std::ranges::any_of(findings, [&](const v1::Finding& each) {
    return each.kind() == kind && each.has_gpu_id() == wanted.has_gpu_id() &&
           each.gpu_id() == wanted.gpu_id();
  });
}

// Whether the check got as far as testing what the finding is about.
bool has_retested(const v1::CheckResult& result, const v1::Finding& finding) {
  return result.problem().empty() &&
         std::ranges::none_of(result.devices(), [&](const v1::DeviceCheck& device) {
           return finding.has_gpu_id() && device.has_gpu_id() && device.gpu_id() == finding.gpu_id() &&
                  !device.why_skipped().empty();
         });
}

// The next node, and others spread evenly over the rest. In a small cluster, that is all of them.
void choose_peers(const std::vector<KnownNode*>& nodes, int64_t own, v1::CheckOrders& orders) {
  const int64_t others = std::ssize(nodes) - 1;
  const int64_t count = std::min<int64_t>(kMostPeers, others);
  for (int64_t index = 0; index < count; ++index) {
    const v1::NodeInfo& info = nodes[(own + 1 + index * others / count) % std::ssize(nodes)]->record.info();
    v1::SnapshotHolder& peer = *orders.add_peers();
    peer.set_node(info.name());
    peer.set_address(snapshot_address(info));
  }
}

void want_witnesses(const KnownNode& tested, NodeTable& nodes) {
  const auto model_of = [](const KnownNode& node) {
    const v1::NodeInfo& info = node.record.info();
    return info.gpus().empty() ? "" : info.gpus(0).name();
  };
  int missing = kWitnesses;
  for (auto& [name, node] : nodes.by_name) {
    if (missing == 0 || &node == &tested || !can_be_checked(node) || model_of(node) != model_of(tested))
      continue;
    --missing;
    const bool is_recent =
        tested.record.check().time_ms() - node.record.check().time_ms() < kResultStaysOpenMs;
    if (node.check.is_idle() && !(node.record.has_check() && is_recent))
      HealthChecks::want(node, CheckReason::kWitness);
  }
}

// Makes the result the node's latest.
void take_result(KnownNode& node, const NodeTable& nodes, Time now) {
  v1::CheckResult& result = *node.record.mutable_check() = *node.check.result;
  result.set_time_ms(unix_ms(now));
  for (v1::DeviceCheck& device : *result.mutable_devices()) {
    if (device.has_gpu_id() || !node.check.has_seen_ranks) continue;
    device.clear_flops();
    device.clear_copy_bytes_per_second();
  }
  // A peer that has gone meanwhile says nothing about the link.
  auto& links = *result.mutable_links();
  const auto is_gone = [&](const v1::LinkCheck& link) {
    const auto peer = nodes.by_name.find(link.peer());
    return peer == nodes.by_name.end() || !can_be_checked(peer->second);
  };
  links.erase(std::remove_if(links.begin(), links.end(), is_gone), links.end());
}

// Replaces the node's findings, but keeps each earlier fault until the node has proved that it is gone.
// Returns whether there is a new fault.
bool revise(KnownNode& node, std::vector<v1::Finding> findings) {
  v1::NodeRecord& record = node.record;
  const bool is_fresh = node.check.result.has_value();
  bool has_new_fault = false;
  for (v1::Finding& finding : findings) {
    const bool was_faulty = has_like(record.findings(), finding, v1::Finding::FAULT);
    const bool was_slow = is_fresh && has_like(record.findings(), finding, v1::Finding::SLOW);
    if (finding.kind() == v1::Finding::SLOW && (was_faulty || was_slow)) finding.set_kind(v1::Finding::FAULT);
    if (finding.kind() == v1::Finding::SLOW && (is_fresh || node.check.is_idle()))
      HealthChecks::want(node, CheckReason::kRetest);
    has_new_fault |= is_fault(finding) && !was_faulty;
  }

  std::vector<v1::Finding> unconfirmed;
  std::ranges::copy_if(record.findings(), std::back_inserter(unconfirmed), [&](const v1::Finding& earlier) {
    return is_fault(earlier) && !has_like(findings, earlier, v1::Finding::FAULT);
  });
  const auto has_passed = [&](const v1::Finding& earlier) { return has_retested(record.check(), earlier); };
  if (is_fresh) {
    record.set_passes(std::ranges::any_of(unconfirmed, has_passed) && !has_new_fault ? record.passes() + 1
                                                                                     : 0);
    if (record.passes() >= kPassesToReturn || node.check.reason == CheckReason::kRequest) {
      std::erase_if(unconfirmed, has_passed);
      record.clear_passes();
    }
    if (record.passes() > 0) HealthChecks::want(node, CheckReason::kRetest);
  }
  record.mutable_findings()->Assign(findings.begin(), findings.end());
  record.mutable_findings()->Add(unconfirmed.begin(), unconfirmed.end());
  return has_new_fault;
}

void end_check(KnownNode& node, Time now, Effects& effects) {
  NodeCheck& check = node.check;
  check.errand.reset();
  check.result.reset();
  if (check.is_idle()) node.record.clear_suspected_by();
  check.retest_at_ms = unix_ms(now) + (kFirstRetestMs << std::min(check.retests, kMostRetestDoublings));
  check.retests = has_fault(node.record) ? check.retests + 1 : 0;
  effects.store_nodes.insert(node.record.info().name());
  effects.send_to.insert(node.record.info().name());
}

}  // namespace

std::string why_no_check(const KnownNode& node) {
  const v1::NodeInfo& info = node.record.info();
  if (!node.connected) return "its worker is not connected";
  if (info.leaving() || info.awaits_restart()) return "its worker is about to stop or restart";
  return info.runs_checks() ? "" : "its worker was started with --no-checks";
}

void HealthChecks::want(KnownNode& node, CheckReason reason) {
  node.check.wanted = std::max(node.check.wanted, reason);
}

void HealthChecks::review_failure(Job& job, NodeTable& nodes, Effects& effects) {
  const v1::Failure* failure = job.take_new_failure(effects);
  if (failure == nullptr || !nodes.by_name.contains(failure->node())) return;
  KnownNode& node = nodes.by_name.at(failure->node());
  const v1::ExitReason& reason = job.record().attempt().ranks(failure->rank()).exit().exit_reason();
  if (reason.kind() == v1::ExitReason::BAD_INPUT || !node.record.info().runs_checks()) return;
  node.record.set_suspected_by(job.id());
  want(node, CheckReason::kFailure);
  effects.store_nodes.insert(failure->node());
}

void HealthChecks::abandon(KnownNode& node) {
  if (!node.check.errand || node.check.result) return;
  node.check.errand.reset();
  want(node, node.check.reason);
}

void HealthChecks::observe(KnownNode& node, const v1::ErrandReport& report) {
  NodeCheck& check = node.check;
  if (!check.errand || check.result || check.errand->id().job() != report.id().job() ||
      check.errand->id().number() != report.id().number())
    return;
  if (report.result().has_check()) {
    check.result = report.result().check();
  } else if (report.has_result()) {
    check.result.emplace().set_problem(report.result().error());
  } else if (report.idle_ms() > kLongestCheckMs) {
    check.result.emplace().set_fault("its health check hangs while " + report.activity());
  }
}

void HealthChecks::begin_checks(NodeTable& nodes, const ClusterView& view, Effects& effects) {
  std::vector<KnownNode*> present;
  for (auto& [name, node] : nodes.by_name) {
    if (can_be_checked(node)) present.push_back(&node);
  }
  for (int64_t index = 0; index < std::ssize(present); ++index) {
    const v1::NodeInfo& info = present[index]->record.info();
    NodeCheck& check = present[index]->check;
    if (check.is_idle()) continue;
    const std::vector<v1::Allocation> allocations = view.allocations_on(info.name());
    check.has_seen_ranks = !allocations.empty() || (check.errand && check.has_seen_ranks);
    if (check.errand) continue;

    check.reason = std::exchange(check.wanted, CheckReason::kNone);
    v1::Errand& errand = check.errand.emplace();
    errand.mutable_id()->set_cluster(cluster_);
    errand.mutable_id()->set_job(fmt::format("check-{}", term_));
    errand.mutable_id()->set_number(++checks_begun_);
    v1::CheckOrders& orders = *errand.mutable_check();
    orders.set_link_key(link_key_);
    choose_peers(present, index, orders);
    for (const v1::Gpu& gpu : info.gpus()) {
      v1::CheckOrders::Gpu& tested = *orders.add_gpus();
      tested.set_id(gpu.id());
      tested.set_selector(gpu.selector());
      tested.set_uuid(gpu.uuid());
      tested.set_name(gpu.name());
      tested.set_compute_capability(gpu.compute_capability());
      tested.set_is_in_use(std::ranges::any_of(allocations, [&](const v1::Allocation& each) {
        return std::ranges::count(each.gpu_ids(), gpu.id()) > 0;
      }));
    }
    effects.send_to.insert(info.name());
  }
}

HealthChecks::Outcome HealthChecks::conclude(NodeTable& nodes, Time now, Effects& effects) {
  Outcome outcome;
  bool has_results = false;
  for (auto& [name, node] : nodes.by_name) {
    if (node.check.result) take_result(node, nodes, now);
    has_results |= node.check.result.has_value();
    if (node.check.is_idle() && has_fault(node.record) && unix_ms(now) >= node.check.retest_at_ms) {
      want(node, CheckReason::kRetest);
      outcome.has_changed = true;
    }
  }
  if (!has_results) return outcome;

  std::map<std::string, const v1::CheckResult*> results;
  for (const auto& [name, node] : nodes.by_name) {
    if (node.record.has_check()) results[name] = &node.record.check();
  }
  const Evidence evidence(results);
  for (auto& [name, node] : nodes.by_name) {
    if (!node.record.has_check() || unix_ms(now) - node.record.check().time_ms() > kResultStaysOpenMs)
      continue;
    const std::string before = why_out_of_service(node.record);
    if (revise(node, evidence.findings_for(name)))
      outcome.faulty.emplace_back(name, node.record.suspected_by());
    if (const std::string after = why_out_of_service(node.record); after != before) {
      ++nodes.capacity_version;
      effects.store_nodes.insert(name);
      effects.log.push_back(
          fmt::format("node {}: {}", name, has_fault(node.record) ? after : "it has passed its checks"));
    }
    if (!node.check.result) continue;
    if (node.check.reason != CheckReason::kWitness && evidence.needs_witnesses(name))
      want_witnesses(node, nodes);
    end_check(node, now, effects);
  }
  outcome.has_changed = true;
  effects.has_news_for_clients = true;
  return outcome;
}

}  // namespace tlcoord
