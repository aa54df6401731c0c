#include "coordinator/server/log_store.h"

#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {

int64_t LogStore::append(const std::string& job, LogKey key, int64_t offset, std::string_view data) {
  const std::lock_guard lock(appending_);
  make_folders(folder_ / job);
  File file(path_of(job, key), O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (file.size() == offset) file.write(data);
  return file.size();
}

std::map<LogKey, int64_t> LogStore::sizes(const std::string& job) const {
  std::map<LogKey, int64_t> found;
  std::error_code no_logs_yet;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / job, no_logs_yet)) {
    const std::vector<std::string> words = split(entry.path().stem().string(), '-');
    if (words.size() != 4) continue;
    const LogKey key{static_cast<int>(parse_integer(words[1]).value_or(0)),
                     static_cast<int>(parse_integer(words[3]).value_or(0))};
    if (path_of(job, key) == entry.path()) found[key] = static_cast<int64_t>(entry.file_size());
  }
  return found;
}

std::string LogStore::read(const std::string& job, LogKey key, int64_t offset, int64_t max_bytes) const {
  return File::open_to_read(path_of(job, key)).read_at(offset, max_bytes);
}

fs::path LogStore::path_of(const std::string& job, LogKey key) const {
  return folder_ / job / fmt::format("attempt-{}-rank-{}.log", key.attempt, key.rank);
}

}  // namespace tlcoord
