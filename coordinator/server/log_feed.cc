#include "coordinator/server/log_feed.h"

#include <thread>

#include "common/spec/job_check.h"

namespace tlcoord {
namespace {

constexpr int64_t kChunkBytes = 256 << 10;
constexpr Milliseconds kPollPeriod{25};
// A rank's last lines can arrive after the report of its exit. This timer runs only while nothing arrives.
constexpr Milliseconds kWaitForLastLines{5000};

void check_request(const Job& job, const v1::LogsRequest& request) {
  if (request.has_rank() && (request.rank() < 0 || request.rank() >= world_size(job.spec()))) {
    throw InputError("{} has ranks 0 to {}, and no rank {}", job.id(), world_size(job.spec()) - 1,
                     request.rank());
  }
  const int latest = job.record().attempt().number();
  const bool may_come = request.follow() && !job.is_over();
  if (request.has_attempt() && (request.attempt() < 0 || (request.attempt() > latest && !may_come))) {
    throw InputError("{} has attempts 0 to {}, and no attempt {}", job.id(), latest, request.attempt());
  }
}

using Sizes = std::map<LogKey, int64_t>;

// The stored sizes, raised to what the ranks that have ended say that they wrote.
Sizes with_last_lines(Sizes sizes, const v1::AttemptRecord& attempt) {
  for (const v1::RankReport& rank : attempt.ranks()) {
    for (const bool is_stderr : {false, true}) {
      const LogKey key{attempt.number(), rank.rank(), is_stderr};
      const int64_t written = is_stderr ? rank.exit().error_log_bytes() : rank.exit().log_bytes();
      if (written > 0) sizes[key] = std::max(sizes[key], written);
    }
  }
  return sizes;
}

// Where each log's tail begins. Unless an attempt is named, only the latest that has written anything has
// one.
Sizes find_tails(const LogStore& logs, const std::string& job, Sizes sizes, const v1::LogsRequest& request) {
  for (auto& [key, offset] : sizes) {
    if (request.has_attempt() || key.attempt == sizes.rbegin()->first.attempt)
      offset = logs.start_of_tail(job, key, std::max(0, request.tail()));
  }
  return sizes;
}

v1::LogChunk chunk_of(const std::string& job, LogKey key, const LogPiece& piece) {
  v1::LogChunk chunk;
  chunk.mutable_attempt()->set_job(job);
  chunk.mutable_attempt()->set_number(key.attempt);
  chunk.set_rank(key.rank);
  chunk.set_is_stderr(key.is_stderr);
  chunk.set_offset(piece.offset);
  chunk.set_data(piece.bytes);
  return chunk;
}

}  // namespace

void feed_logs(Coordinator& coordinator, const User& user, const v1::LogsRequest& request,
               const std::function<void(const v1::LogChunk&)>& send,
               const std::function<void()>& require_wanted) {
  const std::string id = coordinator.read([&](const Cluster& cluster) {
    const Job& job = cluster.job_for(user, Right::kRead, request.job());
    check_request(job, request);
    return job.id();
  });
  Sizes tails;
  Sizes sent;
  Sizes sizes;
  bool has_found_tails = false;
  for (Time last_live = Clock::now();; std::this_thread::sleep_for(kPollPeriod)) {
    require_wanted();
    const v1::JobRecord job =
        coordinator.read([&](const Cluster& cluster) { return cluster.job(id).record(); });
    const Sizes before = std::exchange(sizes, coordinator.logs().sizes(id));
    const Sizes written = with_last_lines(sizes, job.attempt());
    const bool goes_on = request.follow() && !is_final(job.state());
    if (goes_on || (is_final(job.state()) && sizes != before)) last_live = Clock::now();
    const bool is_last_round = !goes_on && (sizes == written || Clock::now() - last_live > kWaitForLastLines);
    if (!request.follow() && !is_last_round) continue;
    if (request.has_tail() && !std::exchange(has_found_tails, true)) {
      sent = tails = find_tails(coordinator.logs(), id, sizes, request);
    }

    for (const auto& [key, size] : is_last_round ? written : sizes) {
      if ((request.has_rank() && key.rank != request.rank()) ||
          (request.has_attempt() && key.attempt != request.attempt()))
        continue;
      for (int64_t& offset = sent[key]; offset < size; require_wanted()) {
        LogPiece piece = coordinator.logs().read(id, key, offset, kChunkBytes).value_or(LogPiece());
        if (piece.offset + std::ssize(piece.bytes) <= offset) piece = {size};  // the reader marks the gap
        const LogTime time =
            request.wants_times() ? coordinator.logs().time_at(id, key, piece.offset) : LogTime();
        piece.bytes.resize(std::min(std::ssize(piece.bytes), time.end - piece.offset));
        v1::LogChunk chunk = chunk_of(id, key, piece);
        chunk.set_time_ms(time.unix_ms);
        chunk.set_starts_tail(tails.contains(key) && tails.at(key) == piece.offset);
        offset = piece.offset + std::ssize(piece.bytes);
        send(chunk);
      }
    }
    if (is_last_round) return;
  }
}

}  // namespace tlcoord
