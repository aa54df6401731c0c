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

}  // namespace tlcoord::cuda
