#include "coordinator/cli/check_text.h"

#include <fmt/core.h>
#include <algorithm>

#include "common/base/text.h"
#include "coordinator/core/check_findings.h"

namespace tlcoord {
namespace {

// "-" if nothing was measured.
template <typename Items, typename Measure, typename Format>
std::string slowest(const Items& items, Measure measure, Format format) {
  double least = 0;
  for (const auto& item : items) {
    const double value = std::invoke(measure, item);
    if (value > 0 && (least == 0 || value < least)) least = value;
  }
  return least > 0 ? format(least) : "-";
}

std::string flops_text(double flops) {
  return flops < 1e12 ? fmt::format("{:.0f} GFLOP/s", flops / 1e9)
                      : fmt::format("{:.0f} TFLOP/s", flops / 1e12);
}

std::string verdict_of(const v1::NodeStatus& node) {
  if (node.findings().empty()) return "ok";
  return std::ranges::count(node.findings(), v1::Finding::FAULT, &v1::Finding::kind) > 0 ? "FAILED"
                                                                                         : "in doubt";
}

}  // namespace

std::string checks_to_text(const v1::NodeList& results) {
  Rows rows = {{"NODE", "RESULT", "DEVICES", "SLOWEST MATMUL", "SLOWEST COPY", "LINKS", "SLOWEST LINK"}};
  std::string notes;
  for (const v1::NodeStatus& node : results.nodes()) {
    const std::string& name = node.info().name();
    const auto& links = node.check().links();
    std::vector<v1::DeviceCheck> devices;  // a CPU's figures are of no interest beside GPUs
    for (const v1::DeviceCheck& device : node.check().devices()) {
      if (device.has_gpu_id() || node.info().gpus().empty()) devices.push_back(device);
      if (!device.why_skipped().empty())
        notes += fmt::format("{}: {} ran no test, since {}\n", name, name_of(device), device.why_skipped());
    }
    rows.push_back(
        {name, verdict_of(node),
         node.info().gpus().empty() ? "CPU" : count_of(node.info().gpus_size(), "GPU"),
         slowest(devices, &v1::DeviceCheck::flops, flops_text),
         slowest(devices, &v1::DeviceCheck::copy_bytes_per_second, rate_text),
         fmt::format("{} of {}", std::ranges::count(links, "", &v1::LinkCheck::fault), links.size()),
         slowest(links, &v1::LinkCheck::bytes_per_second, rate_text)});
    for (const v1::Finding& finding : node.findings())
      notes += fmt::format("{}: {}{}\n", name, finding.kind() == v1::Finding::FAULT ? "set aside: " : "",
                           finding.text());
  }
  return table(rows) + (notes.empty() ? "" : "\n" + notes);
}

bool have_all_passed(const v1::NodeList& results) {
  return std::ranges::all_of(results.nodes(),
                             [](const v1::NodeStatus& node) { return node.findings().empty(); });
}

}  // namespace tlcoord
