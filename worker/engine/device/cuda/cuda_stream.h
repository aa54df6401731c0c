#pragma once

#include <exception>
#include <mutex>

#include "worker/engine/device/cuda/stopwatch.h"
#include "worker/engine/device/stream.h"

namespace tlcoord::cuda {

// Once it is raised, from any thread, nothing that the device computes counts.
class Alarm {
 public:
  // The first error stays.
  void raise(const std::exception_ptr& error) {
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = error;
  }
  void clear() {
    const std::lock_guard lock(mutex_);
    error_ = nullptr;
  }
  void throw_if_raised() const {
    const std::lock_guard lock(mutex_);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  mutable std::mutex mutex_;
  std::exception_ptr error_;
};

// Paces a loop that polls: eager at first, since most waits are short.
class Backoff {
 public:
  void pause() const;

 private:
  Time start_ = Clock::now();
};

class CudaStream final : public Stream {
 public:
  CudaStream(const Alarm& alarm, bool is_urgent);
  ~CudaStream() override { cudaStreamDestroy(handle_); }

  cudaStream_t handle() const { return handle_; }
  Stopwatch& blocked() { return blocked_; }

  void wait_for(Stream& other) override;
  void run_on_host(std::function<void()> work) override;
  void synchronize() override;
  double blocked_seconds() const override { return blocked_.seconds(); }
  Moment mark() override;
  // Waits like `synchronize`, even if the alarm is raised.
  void drain();

 private:
  std::shared_ptr<CUevent_st> record_time();

  const Alarm& alarm_;
  cudaStream_t handle_ = nullptr;
  Event other_reached_ = make_event(cudaEventDisableTiming);
  mutable Stopwatch blocked_;
  // Events know only the time between them, so one of them is tied to the host's clock.
  std::shared_ptr<CUevent_st> anchor_;
  Time anchor_time_;
};

}  // namespace tlcoord::cuda
