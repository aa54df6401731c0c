#include "worker/daemon/log_shipper.h"

#include <sys/stat.h>
#include "common/base/log.h"
#include "common/base/log_file.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/rpc/channel.h"
#include "proto/control.proto.h"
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
    const Key key{{{parts[0], parts[1], number(2)}, number(3)}, parts[4] == "err"};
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

File LogShipper::open(const Key& key) {
  File file(path_of(key), O_RDWR | O_CREAT | O_APPEND, 0600);
  const std::lock_guard lock(mutex_);
  logs_[key] = {};
  return file;
}

void LogShipper::close(const RankKey& key) {
  const std::lock_guard lock(mutex_);
  for (const bool is_stderr : {false, true}) {
    if (const auto log = logs_.find({key, is_stderr}); log != logs_.end()) log->second.is_complete = true;
  }
  has_closed_ = true;
  closed_.notify_all();
}

bool LogShipper::has_work() {
  const std::lock_guard lock(mutex_);
  return !logs_.empty();
}

fs::path LogShipper::path_of(const Key& key) const {
  const AttemptKey& attempt = key.rank.attempt;
  return folder_ / fmt::format("{}.{}.{}.{}.{}", attempt.cluster, attempt.job, attempt.number, key.rank.rank,
                               key.is_stderr ? "err" : "log");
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

// Returns true once the coordinator has the file's current content, or has refused it for good.
bool LogShipper::ship(const Key& key, Log& log) {
  v1::LogChunk chunk;
  chunk.mutable_attempt()->set_cluster(key.rank.attempt.cluster);
  chunk.mutable_attempt()->set_job(key.rank.attempt.job);
  chunk.mutable_attempt()->set_number(key.rank.attempt.number);
  chunk.set_rank(key.rank.rank);
  chunk.set_is_stderr(key.is_stderr);
  try {
    const File file(path_of(key), O_RDWR);
    trim_log(file.fd());
    struct stat written {};
    fstat(file.fd(), &written);
    chunk.set_time_ms(written.st_mtim.tv_sec * 1000 + written.st_mtim.tv_nsec / 1'000'000);
    while (log.shipped_bytes < written.st_size) {
      LogPiece piece = read_log(file, log.shipped_bytes, kChunkBytes);
      chunk.set_offset(piece.offset);

      chunk.set_data(std::move(piece.bytes));
      v1::LogStored stored;
      const auto context = call_context(connection_->access, kCallTimeout);
      context->set_wait_for_ready(true);
      const grpc::Status status = connection_->stub->AppendLog(context.get(), chunk, &stored);
      if (is_credential_failure(status)) reload_token(connection_->access);
      if (!status.ok()) return status.error_code() == grpc::INVALID_ARGUMENT;  // another cluster's log
      log.shipped_bytes = stored.bytes();
    }
  } catch (const InputError& error) {
    if (log.is_complete) log::warning("a rank's log is lost: {}", error.what());
  }
  return true;
}

}  // namespace tlcoord
