#pragma once

#include <compare>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/base/log_file.h"
#include "common/base/time.h"
#include "proto/control.proto.h"

namespace tlcoord {

// How much of the past the coordinator keeps.
struct Keeping {
  Milliseconds finished_jobs = std::chrono::days(30);
  int64_t log_bytes = int64_t{10} << 30;
};

struct LogKey {
  int attempt = 0;
  int rank = 0;
  bool is_stderr = false;

  auto operator<=>(const LogKey&) const = default;
};

// An entry of the file beside each log. The file has one for each second in which the log grew.
struct LogTime {
  int64_t end = INT64_MAX;
  int64_t unix_ms = 0;  // 0: unknown
};

// Ranks' output, one file for each stream of each rank of each attempt. Past `most_bytes` in all, a thread
// drops those that were written longest ago, and so does a disk that is nearly full. A dropped log keeps its
// size, so that readers can tell.
class LogStore {
 public:
  LogStore(fs::path folder, int64_t most_bytes);

  // Appends the chunk unless it is a repeat. Returns the file's size.
  int64_t append(const std::string& job, LogKey key, const v1::LogChunk& chunk);
  // Makes its folder, if the disk allows.
  void add_job(const std::string& job) const;
  std::vector<std::string> jobs() const { return list_folder(folder_); }
  // Drops logs until the disk has space for the coordinator's state. Returns false if that was not enough.
  bool free_up_space();
  // Deletes the job's logs in the background.
  void forget(const std::string& job);

  std::map<LogKey, int64_t> sizes(const std::string& job) const;
  // Nothing if the job has been forgotten.
  std::optional<LogPiece> read(const std::string& job, LogKey key, int64_t offset, int64_t max_bytes) const;
  // The offset at which its last `lines` lines begin.
  int64_t start_of_tail(const std::string& job, LogKey key, int lines) const;
  // When the byte at `offset` had been written, and where the bytes of that time end.
  LogTime time_at(const std::string& job, LogKey key, int64_t offset) const;
  // Its last lines, fit to show.
  std::string tail(const std::string& job, LogKey key, int64_t max_bytes) const;

  // Other files in this folder are deleted along with the job's logs.
  fs::path folder_of(const std::string& job) const { return folder_ / job; }

 private:
  fs::path path_of(const std::string& job, LogKey key) const;
  fs::path times_of(const std::string& job, LogKey key) const { return path_of(job, key).concat(".times"); }
  void note_time(const std::string& job, LogKey key, LogTime time) const;
  void tidy(const std::stop_token& stop);
  void drop_oldest(int64_t least_bytes);

  fs::path folder_;
  int64_t most_bytes_;
  std::mutex appending_;
  std::mutex chores_;
  std::condition_variable_any has_chores_;
  std::vector<std::string> to_forget_;
  int64_t unweighed_bytes_;
  std::jthread tidier_;
};

}  // namespace tlcoord
