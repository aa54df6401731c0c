#pragma once

#include <map>
#include <mutex>
#include <string>

#include "common/base/files.h"

namespace tlcoord {

// This installation's programs and what they need, to be copied to hosts.
class Release {
 public:
  Release();

  // Differs whenever a file does.
  const std::string& id() const { return id_; }
  // A gzipped tar file, made at the first call. Safe from any thread.
  fs::path tarball();

 private:
  void add_tree(const fs::path& from, const fs::path& to);
  void add_system_libraries();

  std::map<fs::path, fs::path> files_;  // by their place in the release
  std::string id_;
  TemporaryFolder folder_{"tlcoord-release"};
  std::mutex mutex_;
};

}  // namespace tlcoord
