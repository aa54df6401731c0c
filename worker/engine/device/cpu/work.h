#pragma once

#include <omp.h>

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "worker/engine/device/tensor.h"

// How CPU kernels reach their data and share out their work.
namespace tlcoord::cpu {

// Enough work to be worth waking a thread for.
inline constexpr int64_t kElementsPerTask = 8192;

template <typename T = float>
T* row(const Tensor& tensor, int64_t index = 0) {
  TL_ASSERT(size_of(tensor.dtype) != 2 || sizeof(T) == 2);
  return reinterpret_cast<T*>(tensor.data) + index * tensor.cols;
}

// Calls `use` with a pointer to the first element of a matrix of weights, in the type that it is held in.
template <typename Use>
[[gnu::always_inline]] inline void with_elements(const Tensor& weights, Use use) {
  if (weights.dtype == DType::kBFloat16) {
    use(row<const BFloat16>(weights));
  } else if (weights.dtype == DType::kFloat16) {
    use(row<const Float16>(weights));
  } else {
    use(row<const float>(weights));
  }
}

// Room for `count` floats in `memory`, from the start of a cache line. The memory grows, and never shrinks.
inline float* aligned_floats(std::vector<float>& memory, int64_t count) {
  constexpr int64_t kCacheLine = 64;
  memory.resize(std::max<size_t>(memory.size(), count + kCacheLine / sizeof(float)));
  void* first = memory.data();
  size_t bytes = memory.size() * sizeof(float);
  return static_cast<float*>(std::align(kCacheLine, count * sizeof(float), first, bytes));
}

// Each thread takes its own run of [0, count), whose data its cache has from the kernel before. Then it helps
// the others, since cores differ in speed from moment to moment. A task that calls this again does that work
// alone.
template <typename Task>
void for_each_index(int64_t count, Task task) {
  if (count == 1 || omp_in_parallel() != 0) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  struct alignas(64) Cursor {
    std::atomic<int64_t> taken = 0;
  };
  std::array<Cursor, 64> cursors;
#pragma omp parallel
  {
    const int runs = std::min<int>(omp_get_num_threads(), cursors.size());
    for (int turn = 0; turn < runs; ++turn) {
      const int owner = (omp_get_thread_num() + turn) % runs;
      const Range run = even_share(count, runs, owner);
      std::atomic<int64_t>& taken = cursors[owner].taken;
      for (int64_t index = 0; taken < run.size() && (index = taken++) < run.size();) task(run.begin + index);
    }
  }
}

// Calls `task` on the runs of [0, total), each `size` long but the last.
template <typename Task>
void for_each_chunk(int64_t total, int64_t size, Task task) {
  for_each_index(ceil_div(total, size), [&](int64_t index) { task(chunk(total, size, index)); });
}

template <typename Task>
void for_each_row_run(const Tensor& tensor, Task task) {
  for_each_chunk(tensor.rows, ceil_div(kElementsPerTask, tensor.cols), task);
}

template <typename Task>
void for_each_row(const Tensor& tensor, Task task) {
  for_each_row_run(tensor, [&](Range rows) {
    for (int64_t index = rows.begin; index < rows.end; ++index) task(index);
  });
}

// For sums over rows: each task has its own columns, and takes the rows in order.
template <typename Task>
void for_each_column_band(const Tensor& tensor, Task task) {
  for_each_chunk(tensor.cols, tensor.cols > 512 ? 256 : 64, task);
}

// Between fp32 and bf16.
template <typename From, typename To>
void convert(const Tensor& from, const Tensor& to) {
  TL_ASSERT(from.elements() == to.elements());
  for_each_chunk(from.elements(), 8 * kElementsPerTask, [&](Range part) {
    const From* source = row<From>(from);
    To* target = row<To>(to);
#pragma omp simd
    for (int64_t i = part.begin; i < part.end; ++i) target[i] = To(source[i]);
  });
}

}  // namespace tlcoord::cpu
