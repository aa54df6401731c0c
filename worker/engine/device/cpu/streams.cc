#include "worker/engine/device/cpu/streams.h"

#include "common/base/time.h"

namespace tlcoord {

void InlineStream::wait_for(Stream& other) {
  run_on_host([&] { other.synchronize(); });
}

void InlineStream::run_on_host(std::function<void()> work) {
  const Time start = Clock::now();
  work();
  blocked_seconds_ += seconds_since(start);
}

Stream::Moment InlineStream::mark() {
  return [now = Clock::now()] { return now; };
}

ThreadStream::ThreadStream() : thread_([this] { serve(); }) {}

ThreadStream::~ThreadStream() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void ThreadStream::run_on_host(std::function<void()> work) {
  const std::lock_guard lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  queue_.push_back(std::move(work));
  changed_.notify_all();
}

void ThreadStream::synchronize() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return queue_.empty(); });
  if (error_) std::rethrow_exception(error_);
}

void ThreadStream::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return queue_.empty(); });
  error_ = nullptr;
}

double ThreadStream::blocked_seconds() const {
  const std::lock_guard lock(mutex_);
  return blocked_seconds_;
}

Stream::Moment ThreadStream::mark() {
  const auto reached = std::make_shared<Time>();
  run_on_host([reached] { *reached = Clock::now(); });
  return [reached] { return *reached; };
}

void ThreadStream::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (closing_) return;
    const std::function<void()> work = std::move(queue_.front());
    lock.unlock();
    const Time start = Clock::now();
    std::exception_ptr error;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    blocked_seconds_ += seconds_since(start);
    queue_.pop_front();
    if (error) {
      error_ = error;
      queue_.clear();
    }
    changed_.notify_all();
  }
}

}  // namespace tlcoord
