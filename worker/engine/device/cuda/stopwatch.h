#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/base/time.h"

namespace tlcoord::cuda {

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

Event make_event(unsigned flags);

// Times stretches of work on the GPU, without waiting for them. Any thread may read it.
class Stopwatch {
 public:
  // `label` must outlast the stretch.
  void start(cudaStream_t stream, const char* label = "");
  void stop(cudaStream_t stream);

  // Of the stretches that have ended.
  double seconds();
  int64_t ended();  // as of the last look

  struct Running {
    const char* label;
    Time since;  // when this call first saw it
  };
  // The stretch that the GPU is in.
  std::optional<Running> running();

 private:
  struct Stretch {
    Event begin;
    Event end;
    const char* label;
    std::optional<Time> seen_running;
  };

  Event take_event();
  void collect();

  std::mutex mutex_;
  std::optional<Stretch> open_;
  std::deque<Stretch> pending_;
  std::vector<Event> spare_;
  double seconds_ = 0;
  int64_t ended_ = 0;
};

}  // namespace tlcoord::cuda
