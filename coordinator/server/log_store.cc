#include "coordinator/server/log_store.h"

#include <sys/stat.h>

#include <ranges>
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

// The folder's size is checked each time 1/kSlack of the limit has been added, and old logs are dropped until
// that much is free again.
constexpr int64_t kSlack = 16;
constexpr int64_t kMostReservedBytes = 64 << 20;
constexpr int64_t kReservedFraction = 8;
constexpr int64_t kEntryBytes = sizeof(LogTime);
constexpr int64_t kTailBlockBytes = 64 << 10;

LogTime entry_at(const File& times, int64_t index) {
  LogTime entry;
  times.read_at(index * kEntryBytes, kEntryBytes).copy(reinterpret_cast<char*>(&entry), kEntryBytes);
  return entry;
}

}  // namespace

LogStore::LogStore(fs::path folder, int64_t most_bytes)
    : folder_(std::move(folder)),
      most_bytes_(most_bytes),
      unweighed_bytes_(most_bytes),
      tidier_([this](const std::stop_token& stop) { tidy(stop); }) {
  free_up_space();
}

void LogStore::add_job(const std::string& job) const {
  std::error_code disk_is_full;
  fs::create_directories(folder_ / job, disk_is_full);
}

bool LogStore::free_up_space() {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder_, unknown);
  const int64_t reserve = std::min<int64_t>(kMostReservedBytes, space.capacity / kReservedFraction);
  if (unknown || std::cmp_greater_equal(space.available, reserve)) return true;
  drop_oldest(2 * reserve - static_cast<int64_t>(space.available));
  return std::cmp_greater_equal(fs::space(folder_, unknown).available, reserve);
}

int64_t LogStore::append(const std::string& job, LogKey key, const v1::LogChunk& chunk) {
  const bool has_space = free_up_space();
  const std::lock_guard lock(appending_);
  make_folders(folder_ / job);
  File file(path_of(job, key), O_WRONLY | O_CREAT, 0600);
  if (chunk.offset() < file.size()) return file.size();
  if (chunk.offset() > file.size() || !has_space)
    file.truncate(0);  // so that there is one hole, at the start
  file.write_at(chunk.offset(), has_space ? chunk.data() : "");
  file.truncate(chunk.offset() + std::ssize(chunk.data()));
  trim_log(file.fd(), std::min(kKeptLogBytes, most_bytes_ / 4));
  if (has_space) note_time(job, key, {file.size(), chunk.time_ms()});

  const std::lock_guard chores(chores_);
  unweighed_bytes_ += std::ssize(chunk.data()) + (chunk.offset() == 0 ? 8192 : 0);
  has_chores_.notify_all();
  return chunk.offset() + std::ssize(chunk.data());
}

void LogStore::note_time(const std::string& job, LogKey key, LogTime time) const {
  File times(times_of(job, key), O_RDWR | O_CREAT, 0600);
  int64_t index = times.size() / kEntryBytes;
  if (index > 0 && entry_at(times, index - 1).unix_ms / 1000 == time.unix_ms / 1000) --index;
  times.write_at(index * kEntryBytes, bytes_of(&time, 1));
}

LogTime LogStore::time_at(const std::string& job, LogKey key, int64_t offset) const {
  Descriptor descriptor(open(times_of(job, key).c_str(), O_RDONLY | O_CLOEXEC));
  if (!descriptor.is_open()) return {};
  const File times = File::adopt(std::move(descriptor), times_of(job, key));
  const auto indices = std::views::iota(int64_t{0}, times.size() / kEntryBytes);
  const auto found = std::ranges::partition_point(
      indices, [&](int64_t index) { return entry_at(times, index).end <= offset; });
  return found != indices.end() ? entry_at(times, *found) : LogTime();
}

int64_t LogStore::start_of_tail(const std::string& job, LogKey key, int lines) const {
  const File file = File::open_to_read(path_of(job, key));
  if (lines == 0) return file.size();
  const int64_t first_kept = std::max<int64_t>(0, lseek(file.fd(), 0, SEEK_DATA));
  // The last byte is left out, since a newline there starts no line.
  for (int64_t end = file.size() - 1; end > first_kept; end -= kTailBlockBytes) {
    const int64_t begin = std::max(first_kept, end - kTailBlockBytes);
    const std::string block = file.read_at(begin, end - begin);
    for (int64_t at = std::ssize(block) - 1; at >= 0; --at) {
      if (block[at] == '\n' && --lines == 0) return begin + at + 1;
    }
  }
  return 0;
}

void LogStore::forget(const std::string& job) {
  const std::lock_guard lock(chores_);
  to_forget_.push_back(job);
  has_chores_.notify_all();
}

void LogStore::tidy(const std::stop_token& stop) {
  std::unique_lock lock(chores_);
  const auto must_weigh = [&] { return unweighed_bytes_ >= most_bytes_ / kSlack; };
  while (has_chores_.wait(lock, stop, [&] { return !to_forget_.empty() || must_weigh(); })) {
    const std::vector<std::string> jobs = std::exchange(to_forget_, {});
    const bool weighs = must_weigh();
    if (weighs) unweighed_bytes_ = 0;
    lock.unlock();
    std::error_code gone;
    for (const std::string& job : jobs) fs::remove_all(folder_ / job, gone);
    if (weighs) drop_oldest(0);
    lock.lock();
  }
}

void LogStore::drop_oldest(int64_t least_bytes) {
  std::multimap<std::pair<int64_t, int64_t>, std::pair<fs::path, int64_t>> oldest_first;
  int64_t total = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator at(folder_, error), end; !error && at != end; at.increment(error)) {
    struct stat status {};
    if (stat(at->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_blocks == 0) continue;
    oldest_first.insert(
        {{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, {at->path(), status.st_blocks * 512}});
    total += status.st_blocks * 512;
  }
  int64_t excess = std::max(least_bytes, total - (most_bytes_ - most_bytes_ / kSlack));
  for (const auto& [time, file] : oldest_first) {
    if (excess <= 0) break;
    excess -= file.second;
    if (file.first.extension() != ".log" && file.first.extension() != ".err") {
      fs::remove(file.first, error);
      continue;
    }
    const std::lock_guard lock(appending_);
    const uintmax_t size = fs::file_size(file.first, error);
    fs::resize_file(file.first, 0, error);
    fs::resize_file(file.first, size, error);
  }
}

std::map<LogKey, int64_t> LogStore::sizes(const std::string& job) const {
  std::map<LogKey, int64_t> found;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / job, missing)) {
    const std::vector<std::string> words = split(entry.path().stem().string(), '-');
    if (words.size() != 4) continue;
    const LogKey key{static_cast<int>(parse_integer(words[1]).value_or(0)),
                     static_cast<int>(parse_integer(words[3]).value_or(0)),
                     entry.path().extension() == ".err"};
    const auto size = static_cast<int64_t>(entry.file_size(missing));
    if (path_of(job, key) == entry.path() && !missing) found[key] = size;
  }
  return found;
}

std::optional<LogPiece> LogStore::read(const std::string& job, LogKey key, int64_t offset,
                                       int64_t max_bytes) const {
  try {
    return read_log(File::open_to_read(path_of(job, key)), offset, max_bytes);
  } catch (const FileError& error) {
    if (error.code() != ENOENT) throw;
    return std::nullopt;
  }
}

std::string LogStore::tail(const std::string& job, LogKey key, int64_t max_bytes) const {
  const Descriptor log(open(path_of(job, key).c_str(), O_RDONLY | O_CLOEXEC));
  return log.is_open() ? tail_of_log(log.get(), max_bytes) : "";
}

fs::path LogStore::path_of(const std::string& job, LogKey key) const {
  return folder_ / job /
         fmt::format("attempt-{}-rank-{}.{}", key.attempt, key.rank, key.is_stderr ? "err" : "log");
}

}  // namespace tlcoord
