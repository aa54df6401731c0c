#include "common/base/parallel.h"

#include <atomic>
#include <future>
#include <vector>

namespace tlcoord {

void for_each_in_parallel(int64_t count, int threads, const std::function<void(int64_t, int)>& body) {
  std::atomic<int64_t> next = 0;
  const auto work = [&](int thread) {
    try {
      for (int64_t index = next++; index < count; index = next++) body(index, thread);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;  // each waits for its thread as it is destroyed
  for (int thread = 1; thread < std::min<int64_t>(threads, count); ++thread)
    helpers.push_back(std::async(std::launch::async, work, thread));
  work(0);
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace tlcoord
