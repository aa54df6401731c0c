#pragma once

#include <map>
#include <string>
#include <vector>

#include "proto/check.proto.h"

namespace tlcoord {

// Draws conclusions from the latest health check of every node. A device is blamed for what it does
// differently only if most of its like agree, and a node for its links only if its peers reach each other.
class Evidence {
 public:
  // By node. The results must outlive this object.
  explicit Evidence(std::map<std::string, const v1::CheckResult*> results);

  std::vector<v1::Finding> findings_for(const std::string& node) const;
  // Whether one of the node's devices has too few of its like for a majority.
  bool needs_witnesses(const std::string& node) const;

 private:
  // Devices of one model, under the same software.
  struct LikeDevices {
    int count = 0;
    std::map<uint64_t, int> step_checksums;  // with how many devices got each
    std::vector<double> flops;               // sorted, as are the copy rates
    std::vector<double> copy_rates;
  };

  const LikeDevices& like(const v1::DeviceCheck& device) const {
    return kinds_.at({device.model(), device.software()});
  }
  void judge_device(const v1::DeviceCheck& device, std::vector<v1::Finding>& findings) const;
  void judge_links(const std::string& node, std::vector<v1::Finding>& findings) const;
  bool is_cut_off(const std::string& node) const;

  std::map<std::string, const v1::CheckResult*> results_;
  std::map<std::pair<std::string, uint64_t>, LikeDevices> kinds_;
  std::vector<double> link_rates_;  // sorted
};

// Such as "2 GiB/s".
std::string rate_text(double bytes_per_second);
// "the CPU", or such as "GPU 3".
std::string name_of(const v1::DeviceCheck& device);

}  // namespace tlcoord
