#include "coordinator/core/check_findings.h"

#include <fmt/core.h>
#include <algorithm>

#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

// Of the median, below which something is slow. Healthy devices of one model differ by a few percent, and a
// CPU's cores by up to 40% when their hyperthreads are busy. Copies and links also depend on what they are
// plugged into.
constexpr double kLeastShareOfFlops = 0.5;
constexpr double kLeastShareOfCopyRate = 0.3;
constexpr double kLeastShareOfLinkRate = 0.1;

constexpr int kDevicesForMajority = 3;

bool has_computed(const v1::DeviceCheck& device) {
  return device.fault().empty() && device.why_skipped().empty();
}
bool works(const v1::LinkCheck& link) { return link.fault().empty(); }

// Of two values, the higher.
double median_of(const std::vector<double>& sorted) { return sorted.empty() ? 0 : sorted[sorted.size() / 2]; }

v1::Finding& add_finding(v1::Finding::Kind kind, const std::string& text,
                         std::vector<v1::Finding>& findings) {
  v1::Finding& finding = findings.emplace_back();
  finding.set_kind(kind);
  finding.set_text(one_line(text));
  return finding;
}

}  // namespace

Evidence::Evidence(std::map<std::string, const v1::CheckResult*> results) : results_(std::move(results)) {
  for (const auto& [node, result] : results_) {
    for (const v1::DeviceCheck& device : result->devices()) {
      if (!has_computed(device)) continue;
      LikeDevices& kind = kinds_[{device.model(), device.software()}];
      ++kind.count;
      ++kind.step_checksums[device.step_checksum()];
      if (device.flops() > 0) kind.flops.push_back(device.flops());
      if (device.copy_bytes_per_second() > 0) kind.copy_rates.push_back(device.copy_bytes_per_second());
    }
    for (const v1::LinkCheck& link : result->links()) {
      if (works(link)) link_rates_.push_back(link.bytes_per_second());
    }
  }
  for (auto& [key, kind] : kinds_) {
    std::ranges::sort(kind.flops);
    std::ranges::sort(kind.copy_rates);
  }
  std::ranges::sort(link_rates_);
}

std::vector<v1::Finding> Evidence::findings_for(const std::string& node) const {
  const v1::CheckResult& result = *results_.at(node);
  std::vector<v1::Finding> findings;
  if (!result.fault().empty()) add_finding(v1::Finding::FAULT, result.fault(), findings);
  if (!result.problem().empty())
    add_finding(v1::Finding::DOUBT, "it could not be checked: " + result.problem(), findings);
  for (const v1::DeviceCheck& device : result.devices()) judge_device(device, findings);
  judge_links(node, findings);
  return findings;
}

bool Evidence::needs_witnesses(const std::string& node) const {
  return std::ranges::any_of(results_.at(node)->devices(), [&](const v1::DeviceCheck& device) {
    return has_computed(device) && like(device).count < kDevicesForMajority;
  });
}

void Evidence::judge_device(const v1::DeviceCheck& device, std::vector<v1::Finding>& findings) const {
  const auto add = [&](v1::Finding::Kind kind, const std::string& text) {
    v1::Finding& finding = add_finding(kind, fmt::format("{} {}", name_of(device), text), findings);
    if (device.has_gpu_id()) finding.set_gpu_id(device.gpu_id());
  };
  if (!device.fault().empty()) add(v1::Finding::FAULT, device.fault());
  if (!has_computed(device)) return;

  const LikeDevices& kind = like(device);
  int most_votes = 0;
  for (const auto& [checksum, votes] : kind.step_checksums) most_votes = std::max(most_votes, votes);
  if (2 * most_votes <= kind.count) {
    add(v1::Finding::DOUBT,
        "and others of its model disagree about the bits of a training step, and no result has a majority; "
        "check more nodes");
  } else if (kind.step_checksums.at(device.step_checksum()) < most_votes) {
    add(v1::Finding::FAULT,
        fmt::format(
            "corrupts data silently: its training step gives other bits than {} of its model agree on",
            most_votes));
  }

  const double usual_flops = median_of(kind.flops);
  const double usual_rate = median_of(kind.copy_rates);
  if (device.flops() > 0 && device.flops() < kLeastShareOfFlops * usual_flops) {
    add(v1::Finding::SLOW, fmt::format("is slow: its matmul reaches {:.0f}% of what others of its model do",
                                       100 * device.flops() / usual_flops));
  } else if (const double rate = device.copy_bytes_per_second();
             rate > 0 && rate < kLeastShareOfCopyRate * usual_rate) {
    add(v1::Finding::SLOW, fmt::format("is slow: it copies {}, and others of its model {}", rate_text(rate),
                                       rate_text(usual_rate)));
  }
}

bool Evidence::is_cut_off(const std::string& node) const {
  const auto reaches_a_third_node = [&](const v1::LinkCheck& link) {
    return results_.contains(link.peer()) &&
           std::ranges::any_of(results_.at(link.peer())->links(),
                               [&](const v1::LinkCheck& own) { return own.peer() != node && works(own); });
  };
  if (!results_.contains(node)) return false;
  const auto& links = results_.at(node)->links();
  return std::ranges::none_of(links, works) && std::ranges::count_if(links, reaches_a_third_node) >= 2;
}

void Evidence::judge_links(const std::string& node, std::vector<v1::Finding>& findings) const {
  const auto& links = results_.at(node)->links();
  if (is_cut_off(node)) {
    add_finding(
        v1::Finding::FAULT,
        fmt::format("its links to all {} tested nodes are broken: {}", links.size(), links[0].fault()),
        findings);
    return;
  }
  for (const v1::LinkCheck& link : links) {
    const std::string name = fmt::format("the link from {} to {}", node, link.peer());
    if (!works(link)) {
      if (!is_cut_off(link.peer()))
        add_finding(v1::Finding::DOUBT, fmt::format("{} is broken: {}", name, link.fault()), findings);
    } else if (link.bytes_per_second() < kLeastShareOfLinkRate * median_of(link_rates_)) {
      add_finding(v1::Finding::DOUBT,
                  fmt::format("{} is slow: it carries {}, and others {}", name,
                              rate_text(link.bytes_per_second()), rate_text(median_of(link_rates_))),
                  findings);
    }
  }
}

std::string rate_text(double bytes_per_second) {
  return format_size(static_cast<int64_t>(bytes_per_second)) + "/s";
}

std::string name_of(const v1::DeviceCheck& device) {
  return device.has_gpu_id() ? fmt::format("GPU {}", device.gpu_id()) : "the CPU";
}

}  // namespace tlcoord
