#pragma once

#include <compare>
#include <map>
#include <mutex>
#include <string>

#include "common/base/files.h"

namespace tlcoord {

struct LogKey {
  int attempt = 0;
  int rank = 0;

  auto operator<=>(const LogKey&) const = default;
};

// Ranks' output, one file for each rank of each attempt.
class LogStore {
 public:
  explicit LogStore(fs::path folder) : folder_(std::move(folder)) {}

  // Appends `data` if it starts where the file ends, so a repeat is harmless. Returns the file's size.
  int64_t append(const std::string& job, LogKey key, int64_t offset, std::string_view data);

  std::map<LogKey, int64_t> sizes(const std::string& job) const;
  std::string read(const std::string& job, LogKey key, int64_t offset, int64_t max_bytes) const;

 private:
  fs::path path_of(const std::string& job, LogKey key) const;

  fs::path folder_;
  std::mutex appending_;
};

}  // namespace tlcoord
