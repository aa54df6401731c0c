#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/cli/ssh/host.h"

namespace tlcoord {

// What `up` remembers of its cluster, in a file beside the client's config.
struct SavedCluster {
  fs::path client_config;
  std::vector<std::string> hosts;  // the first runs the coordinator
  HostOptions options;
  std::string address;  // of the coordinator, for workers
  std::string listen;

  // `flag` is --config. Without hosts if there is no such cluster yet.
  static SavedCluster load(const std::string& flag);
  // The same, but it must exist. `what` starts the error.
  static SavedCluster require(const std::string& flag, std::string_view what);
  void save() const;
  // Deletes both files.
  void erase() const;

  Host head() const { return {hosts.at(0), options}; }
  std::vector<Host> all_hosts() const;
};

}  // namespace tlcoord
