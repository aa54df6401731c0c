#pragma once

#include <chrono>

namespace tlcoord {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Milliseconds = std::chrono::milliseconds;

inline double to_seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

inline double seconds_since(Time start) { return to_seconds(Clock::now() - start); }

}  // namespace tlcoord
