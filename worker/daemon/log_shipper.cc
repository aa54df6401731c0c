#include "worker/daemon/log_shipper.h"

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/rpc/channel.h"
#include "proto/services.grpc.pb.h"

namespace tlcoord {
namespace {

constexpr int64_t kChunkBytes = 256 << 10;
constexpr Milliseconds kPeriod{200};
constexpr Milliseconds kCallTimeout{2000};

}  // namespace

struct LogShipper::Connection {
  Access access;
  std::unique_ptr<v1::WorkerService::Stub> stub = v1::WorkerService::NewStub(open_channel(access));
};

LogShipper::LogShipper(fs::path folder, const Access& access)
    : folder_(std::move(folder)), connection_(new Connection{access}) {
  make_folders(folder_);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const std::vector<std::string> parts = split(entry.path().filename().string(), '.');
    if (parts.size() != 5) continue;
    const auto number = [&](int index) { return static_cast<int>(parse_integer(parts[index]).value_or(0)); };
    const RankKey key{{parts[0], parts[1], number(2)}, number(3)};
    if (path_of(key) == entry.path()) logs_[key].is_complete = true;
  }
  thread_ = std::jthread([this](const std::stop_token& stop) {
    for (bool is_last = false; !is_last; ship_all()) {
      std::unique_lock lock(mutex_);
      closed_.wait_for(lock, stop, kPeriod, [&] { return std::exchange(has_closed_, false); });
      is_last = stop.stop_requested();
    }
  });
}

LogShipper::~LogShipper() = default;

File LogShipper::open(const RankKey& key) {
  File file(path_of(key), O_RDWR | O_CREAT | O_APPEND, 0600);
  const std::lock_guard lock(mutex_);
  logs_[key] = {};
  return file;
}

void LogShipper::close(const RankKey& key) {
  const std::lock_guard lock(mutex_);
  logs_[key].is_complete = has_closed_ = true;
  closed_.notify_all();
}

fs::path LogShipper::path_of(const RankKey& key) const {
  return folder_ /
         fmt::format("{}.{}.{}.{}.log", key.attempt.cluster, key.attempt.job, key.attempt.number, key.rank);
}

void LogShipper::ship_all() {
  std::unique_lock lock(mutex_);
  for (auto [key, log] : std::map(logs_)) {
    lock.unlock();
    const bool is_shipped = ship(key, log);
    lock.lock();
    logs_[key].shipped_bytes = log.shipped_bytes;
    if (!is_shipped) return;  // the coordinator is away, and the next round carries on
    if (!log.is_complete) continue;
    logs_.erase(key);
    std::error_code already_gone;
    fs::remove(path_of(key), already_gone);
  }
}

// True once the coordinator has all that it will ever take of the file as it is now.
bool LogShipper::ship(const RankKey& key, Log& log) {
  v1::LogChunk chunk;
  chunk.mutable_attempt()->set_cluster(key.attempt.cluster);
  chunk.mutable_attempt()->set_job(key.attempt.job);
  chunk.mutable_attempt()->set_number(key.attempt.number);
  chunk.set_rank(key.rank);
  try {
    const File file = File::open_to_read(path_of(key));
    for (const int64_t size = file.size(); log.shipped_bytes < size;) {
      chunk.set_offset(log.shipped_bytes);
      chunk.set_data(file.read_at(log.shipped_bytes, kChunkBytes));
      v1::LogStored stored;
      const auto context = call_context(connection_->access, kCallTimeout);
      context->set_wait_for_ready(true);
      const grpc::Status status = connection_->stub->AppendLog(context.get(), chunk, &stored);
      if (!status.ok()) return status.error_code() == grpc::INVALID_ARGUMENT;  // another cluster's log
      log.shipped_bytes = stored.bytes();
    }
  } catch (const InputError& error) {
    if (log.is_complete) log::warning("a rank's log is lost: {}", error.what());
  }
  return true;
}

}  // namespace tlcoord
