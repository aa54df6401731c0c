#include "worker/engine/device/cuda/stopwatch.h"

#include "worker/engine/device/cuda/check.h"

namespace tlcoord::cuda {

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "make an event");
  return {event, cudaEventDestroy};
}

Event Stopwatch::take_event() {
  const std::lock_guard lock(mutex_);
  if (spare_.empty()) collect();
  if (spare_.empty()) return make_event(cudaEventDefault);
  Event event = std::move(spare_.back());
  spare_.pop_back();
  return event;
}

// Recording blocks when the stream's queue is full, so it is done without the lock.
void Stopwatch::start(cudaStream_t stream, const char* label) {
  open_ = {take_event(), take_event(), label};
  check(cudaEventRecord(open_->begin.get(), stream), "record an event");
}

void Stopwatch::stop(cudaStream_t stream) {
  check(cudaEventRecord(open_->end.get(), stream), "record an event");
  const std::lock_guard lock(mutex_);
  pending_.push_back(std::move(*open_));
}

void Stopwatch::collect() {
  for (; !pending_.empty() && is_ready(cudaEventQuery(pending_.front().end.get())); pending_.pop_front()) {
    Stretch& stretch = pending_.front();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, stretch.begin.get(), stretch.end.get()), "read an event");
    seconds_ += milliseconds / 1000;
    ++ended_;
    spare_.push_back(std::move(stretch.begin));
    spare_.push_back(std::move(stretch.end));
  }
}

double Stopwatch::seconds() {
  const std::lock_guard lock(mutex_);
  collect();
  return seconds_;
}

int64_t Stopwatch::ended() {
  const std::lock_guard lock(mutex_);
  return ended_;
}

std::optional<Stopwatch::Running> Stopwatch::running() {
  const std::lock_guard lock(mutex_);
  collect();
  if (pending_.empty() || !is_ready(cudaEventQuery(pending_.front().begin.get()))) return std::nullopt;
  Stretch& stretch = pending_.front();
  if (!stretch.seen_running) stretch.seen_running = Clock::now();
  return Running{stretch.label, *stretch.seen_running};
}

}  // namespace tlcoord::cuda
