#pragma once

#include <condition_variable>
#include <mutex>
#include <stop_token>

#include "common/base/time.h"

namespace tlcoord {

// Sleeps, for a thread that works periodically. Returns false, at once, if the thread is asked to stop.
inline bool rest(Milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, time, [&] { return stop.stop_requested(); });
}

}  // namespace tlcoord
