#include "worker/engine/device/cuda/cuda_stream.h"

#include <thread>

#include "worker/engine/device/cuda/check.h"

namespace tlcoord::cuda {

void Backoff::pause() const {
  using namespace std::chrono_literals;
  Clock::now() - start_ < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(20us);
}

CudaStream::CudaStream(const Alarm& alarm, bool is_urgent) : alarm_(alarm) {
  check(cudaStreamCreateWithPriority(&handle_, cudaStreamNonBlocking, is_urgent ? -1 : 0), "make a stream");
}

void CudaStream::wait_for(Stream& other) {
  check(cudaEventRecord(other_reached_.get(), dynamic_cast<CudaStream&>(other).handle_), "record an event");
  blocked_.start(handle_);
  check(cudaStreamWaitEvent(handle_, other_reached_.get(), 0), "wait for an event");
  blocked_.stop(handle_);
}

void CudaStream::run_on_host(std::function<void()> work) {
  synchronize();
  work();
}

// Polls, since a stream that waits for a dead peer never ends. An aborted collective does end, with garbage,
// so the alarm has the last word.
void CudaStream::synchronize() {
  for (const Backoff backoff; !is_ready(cudaStreamQuery(handle_)); backoff.pause()) alarm_.throw_if_raised();
  alarm_.throw_if_raised();
}

void CudaStream::drain() {
  for (const Backoff backoff; !is_ready(cudaStreamQuery(handle_));) backoff.pause();
}

std::shared_ptr<CUevent_st> CudaStream::record_time() {
  Event event = make_event(cudaEventDefault);
  check(cudaEventRecord(event.get(), handle_), "record an event");
  return event;
}

Stream::Moment CudaStream::mark() {
  if (!anchor_) {
    anchor_ = record_time();
    synchronize();
    anchor_time_ = Clock::now();
  }
  return [this, event = record_time()] {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, anchor_.get(), event.get()), "read an event");
    return anchor_time_ +
           std::chrono::round<Clock::duration>(std::chrono::duration<double>(milliseconds / 1e3));
  };
}

}  // namespace tlcoord::cuda
