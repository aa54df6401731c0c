#pragma once

#include <chrono>

namespace tlcoord {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Milliseconds = std::chrono::milliseconds;

inline double to_seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

// What to add to a Time to count it from Unix's epoch.
inline Clock::duration steady_to_unix() {
  return std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
}

// For a Time whose epoch is Unix's, as the coordinator's is.
inline int64_t unix_ms(Time time) {
  return std::chrono::floor<Milliseconds>(time.time_since_epoch()).count();
}
inline int64_t unix_ms_now() { return unix_ms(Clock::now() + steady_to_unix()); }
inline double seconds_since(Time start) { return to_seconds(Clock::now() - start); }

}  // namespace tlcoord
