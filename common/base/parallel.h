#pragma once

#include <cstdint>
#include <functional>

namespace tlcoord {

// Calls body(index, thread) once for each index below `count`, on up to `threads` threads, of which the
// caller is number 0. Indices start in order. After an exception no more start, and the caller gets the
// exception.
void for_each_in_parallel(int64_t count, int threads, const std::function<void(int64_t, int)>& body);

}  // namespace tlcoord
