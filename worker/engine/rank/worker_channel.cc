#include "worker/engine/rank/worker_channel.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/plan/snapshots.h"
#include "common/spec/job_check.h"
#include "proto/job/communication.proto.h"
#include "proto/plan.proto.h"
#include "proto/snapshot.proto.h"
#include "worker/engine/runtime/diverged.h"
#include "worker/engine/runtime/storage_error.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kPositionPeriod{100};

std::atomic<bool> stop_signalled = false;

// SIGTERM goes to a thread that does nothing else, so that no wait in Gloo, NCCL or a plug-in ends with
// EINTR. Later threads inherit the caller's mask.
void divert_stop_signal() {
  std::thread([] {
    while (true) pause();
  }).detach();
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
}

v1::ExitReason::Kind classify(const std::exception& error, const v1::Job& job) {
  if (dynamic_cast<const PeerError*>(&error) != nullptr) return v1::ExitReason::PEER;
  if (dynamic_cast<const DivergedError*>(&error) != nullptr) return v1::ExitReason::FATAL;
  if (dynamic_cast<const StorageError*>(&error) != nullptr) return v1::ExitReason::STORAGE;
  if (const auto* file = dynamic_cast<const FileError*>(&error)) {
    if (task_of(job).trains && !file->is_read() && is_within(file->path(), job.output()))
      return v1::ExitReason::STORAGE;
    if (file->may_pass()) return v1::ExitReason::INTERNAL;
  }
  return dynamic_cast<const InputError*>(&error) != nullptr ? v1::ExitReason::BAD_INPUT
                                                            : v1::ExitReason::INTERNAL;
}

v1::Position position_of(const Groups& groups) {
  const Groups::Whereabouts whereabouts = groups.whereabouts();
  v1::Position position;
  position.set_collectives(whereabouts.collectives_begun);
  position.set_waiting_in(whereabouts.waiting_in);
  return position;
}

}  // namespace

WorkerChannel::WorkerChannel(RankChannel& channel, v1::RankStart start)
    : channel_(channel), start_(std::move(start)) {
  divert_stop_signal();
  take_snapshot_files(inherited_snapshot_files(start_.snapshots()));
  std::thread(&WorkerChannel::listen, this, abort_).detach();
}

// `abort` is that of the latest start that this thread has received, so an abort never reaches a later
// attempt.
void WorkerChannel::listen(std::stop_source abort) {
  while (std::optional<v1::ToRank> message = channel_.receive()) {
    if (message->abort()) abort.request_stop();
    if (message->has_stop()) kill(getpid(), SIGTERM);
    const std::lock_guard lock(mutex_);
    if (message->has_rendezvous()) {
      const auto& values = message->rendezvous().values();
      rendezvous_values_.emplace(values.begin(), values.end());
    } else if (message->has_start()) {
      abort = std::stop_source();
      stop_signalled = false;
      std::signal(SIGTERM, SIG_DFL);
      rendezvous_values_.reset();
      next_start_ = {message->start(), channel_.take_descriptors(), abort};
    }
    has_news_.notify_all();
  }
  _exit(kExitFailed);  // the worker is gone, or has dismissed this spare
}

void WorkerChannel::wait_as_spare() {
  v1::FromRank message;
  message.set_is_spare_ready(true);
  send_to_worker(message);
  await_next_start();
}

void WorkerChannel::wait_as_survivor(const v1::Survivor& survivor) {
  snapshot_files_ = {};
  std::signal(SIGTERM, SIG_IGN);  // one may still be on its way for the attempt that has ended
  v1::FromRank message;
  *message.mutable_survivor() = survivor;
  send_to_worker(message);
  await_next_start();
}

void WorkerChannel::await_next_start() {
  std::unique_lock lock(mutex_);
  has_news_.wait(lock, [&] { return next_start_.has_value(); });
  NextStart next = *std::exchange(next_start_, std::nullopt);

  start_ = std::move(next.start);
  abort_ = next.abort;
  take_snapshot_files(take_over_logs(std::move(next.files)));
}

// The start numbers the files as a new process inherits them. Those that come over the socket have other
// numbers.
void WorkerChannel::take_snapshot_files(std::vector<Descriptor> files) {
  for (int slot = 0; slot < kSnapshotSlots && start_.snapshots().takes_snapshots(); ++slot)
    snapshot_files_.slots.push_back(std::move(files.at(slot)));
  for (v1::ShardLocation& location : *start_.mutable_snapshots()->mutable_resume_from()) {
    if (location.inherited() == 0) continue;
    snapshot_files_.resumed.push_back(std::move(files.at(location.inherited() - kFirstSnapshotDescriptor)));
    location.set_inherited(snapshot_files_.resumed.back().get());
  }
}

void WorkerChannel::send_to_worker(const v1::FromRank& message) {
  channel_.send(message);
  if (!channel_.is_open()) _exit(kExitFailed);  // the worker is gone, and its ranks go with it
}

KeyValues WorkerChannel::exchange(const KeyValues& puts, const std::vector<std::string>& wants,
                                  std::optional<Milliseconds> timeout) {
  v1::FromRank request;
  request.mutable_rendezvous()->mutable_puts()->insert(puts.begin(), puts.end());
  request.mutable_rendezvous()->mutable_wants()->Add(wants.begin(), wants.end());
  send_to_worker(request);
  if (wants.empty()) return {};
  std::unique_lock lock(mutex_);
  const Time deadline = timeout ? Clock::now() + *timeout : Time::max();
  if (has_news_.wait_until(lock, abort_token(), deadline, [&] { return rendezvous_values_.has_value(); }))
    return *std::exchange(rendezvous_values_, std::nullopt);
  throw_if_aborted(abort_token());
  throw PeerError("not all ranks had started within communication.timeout");
}

void WorkerChannel::report(const v1::Progress& progress) {
  v1::FromRank message;
  *message.mutable_progress() = progress;
  send_to_worker(message);
}

void WorkerChannel::notify(const std::string& notice) {
  log::info("{}", notice);
  v1::FromRank message;
  message.set_notice(one_line(notice));
  send_to_worker(message);
}

void WorkerChannel::announce(const v1::SnapshotShard& shard) {
  v1::FromRank message;
  *message.mutable_snapshot() = shard;
  send_to_worker(message);
}

std::jthread WorkerChannel::follow(const Groups& groups) {
  return std::jthread([this, &groups](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    v1::FromRank last;
    while (!stopped.wait_for(lock, stop, kPositionPeriod, [&] { return stop.stop_requested(); })) {
      const v1::Position now = position_of(groups);
      if (now.collectives() == last.position().collectives() &&
          now.waiting_in() == last.position().waiting_in())
        continue;
      *last.mutable_position() = now;
      send_to_worker(last);
    }
  });
}

void WorkerChannel::catch_stop_signal() {
  std::signal(SIGTERM, [](int) { stop_signalled = true; });
}

bool WorkerChannel::stop_requested() const { return stop_signalled; }

void WorkerChannel::give_up(const std::exception& error) {
  const v1::ExitReason::Kind kind = classify(error, start_.job());
  if (kind == v1::ExitReason::PEER && abort_.stop_requested()) return;  // the worker knows why
  if (*error.what() != '\0') log::error("{}", error.what());
  if (kind == v1::ExitReason::PEER && restarts_warm(start_.job())) {
    send_exit_reason(kind, error.what());
    abort_.request_stop();
    return;
  }
  v1::ExitReason details;
  if (const auto* storage = dynamic_cast<const StorageError*>(&error))
    details.set_unwritten_metrics(storage->unwritten_metrics);
  if (const auto* diverged = dynamic_cast<const DivergedError*>(&error))
    details.set_first_bad_step(diverged->first_bad_step);
  leave(kind, error.what(), details);
}

void WorkerChannel::leave(v1::ExitReason::Kind kind, const std::string& message, v1::ExitReason exit_reason) {
  send_exit_reason(kind, message, std::move(exit_reason));
  _exit(kind == v1::ExitReason::BAD_INPUT ? kExitBadInput : kExitFailed);
}

void WorkerChannel::send_exit_reason(v1::ExitReason::Kind kind, const std::string& message,
                                     v1::ExitReason exit_reason) {
  exit_reason.set_kind(kind);
  exit_reason.set_message(one_line(message));
  v1::FromRank last;
  *last.mutable_exit_reason() = std::move(exit_reason);
  send_to_worker(last);
}

}  // namespace tlcoord
