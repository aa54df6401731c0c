#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "worker/engine/device/stream.h"

namespace tlcoord {

// The CPU's compute stream: work runs on the caller's thread, at once.
class InlineStream final : public Stream {
 public:
  void wait_for(Stream& other) override;
  void run_on_host(std::function<void()> work) override;
  void synchronize() override {}
  double blocked_seconds() const override { return blocked_seconds_; }
  Moment mark() override;

 private:
  double blocked_seconds_ = 0;
};

// The CPU's other streams: a thread, so that transfers overlap kernels as they do on a GPU.
class ThreadStream final : public Stream {
 public:
  ThreadStream();
  ~ThreadStream() override;

  void wait_for(Stream& other) override { other.synchronize(); }
  void run_on_host(std::function<void()> work) override;
  void synchronize() override;
  double blocked_seconds() const override;
  Moment mark() override;
  // Waits like `synchronize`, but forgets the error.
  void drain();

 private:
  void serve();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;  // the front stays until it is done
  std::exception_ptr error_;
  double blocked_seconds_ = 0;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace tlcoord
