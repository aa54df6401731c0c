#include "coordinator/server/log_feed.h"

#include <thread>

#include "common/spec/job_check.h"

namespace tlcoord {
namespace {

constexpr int64_t kChunkBytes = 256 << 10;
constexpr Milliseconds kPollPeriod{25};
constexpr Milliseconds kWaitForLastLines{2000};  // they travel apart from the news of a rank's exit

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

bool has_last_lines(const v1::AttemptRecord& attempt, std::map<LogKey, int64_t> sizes) {
  return std::all_of(attempt.ranks().begin(), attempt.ranks().end(), [&](const v1::RankReport& rank) {
    return sizes[{attempt.number(), rank.rank()}] >= rank.exit().log_bytes() &&
           sizes[{attempt.number(), rank.rank(), true}] >= rank.exit().error_log_bytes();
  });
}

}  // namespace

void feed_logs(Coordinator& coordinator, const v1::LogsRequest& request,
               const std::function<void(const v1::LogChunk&)>& send,
               const std::function<void()>& require_wanted) {
  const std::string id = coordinator.read([&](const Cluster& cluster) {
    check_request(cluster.job(request.job()), request);
    return cluster.job(request.job()).id();
  });
  std::map<LogKey, int64_t> sent;
  for (Time last_live = Clock::now();; std::this_thread::sleep_for(kPollPeriod)) {
    require_wanted();
    const v1::JobRecord job =
        coordinator.read([&](const Cluster& cluster) { return cluster.job(id).record(); });
    const std::map<LogKey, int64_t> sizes = coordinator.logs().sizes(id);
    const bool goes_on = request.follow() && !is_final(job.state());
    if (goes_on) last_live = Clock::now();
    const bool is_last_round =
        !goes_on && (has_last_lines(job.attempt(), sizes) || Clock::now() - last_live > kWaitForLastLines);
    if (!request.follow() && !is_last_round) continue;

    for (const auto& [key, size] : sizes) {
      if ((request.has_rank() && key.rank != request.rank()) ||
          (request.has_attempt() && key.attempt != request.attempt()))
        continue;
      for (int64_t& offset = sent[key]; offset < size; require_wanted()) {
        const std::optional<LogPiece> piece = coordinator.logs().read(id, key, offset, kChunkBytes);
        if (!piece || piece->offset + std::ssize(piece->bytes) <= offset) break;
        v1::LogChunk chunk;
        chunk.mutable_attempt()->set_job(id);
        chunk.mutable_attempt()->set_number(key.attempt);
        chunk.set_rank(key.rank);
        chunk.set_is_stderr(key.is_stderr);
        chunk.set_offset(piece->offset);
        chunk.set_data(piece->bytes);
        offset = piece->offset + std::ssize(piece->bytes);
        send(chunk);
      }
    }
    if (is_last_round) return;
  }
}

}  // namespace tlcoord
