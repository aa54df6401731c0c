#pragma once

#include <functional>

#include "common/base/files.h"

namespace tlcoord::test {

// Hosts in network namespaces of their own, joined by a bridge that leads nowhere else. This process moves to
// the bridge's namespace for good.
class PrivateNetwork {
 public:
  static constexpr const char* kBridgeAddress = "10.99.0.1";

  // False where the system allows no namespaces.
  static bool enter();
  explicit PrivateNetwork(int hosts);

  // Processes that `start` starts are on that host.
  void on_host(int host, const std::function<void()>& start) const;
  // Without its link, a host's packets vanish.
  static void set_link(int host, bool is_up);
  // Packets between hosts that are isolated vanish. Each still reaches all others.
  static void isolate(int host);

 private:
  File bridge_;
  std::vector<File> hosts_;
};

}  // namespace tlcoord::test
