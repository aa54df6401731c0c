#pragma once

#include "worker/engine/device/tensor.h"

// How CPU kernels reach their data and share out their work.
namespace tlcoord::cpu {

// Enough work to be worth waking a thread for.
inline constexpr int64_t kElementsPerTask = 8192;

template <typename T = float>
T* row(const Tensor& tensor, int64_t index = 0) {
  TL_ASSERT(tensor.dtype != DType::kBFloat16 || (std::is_same_v<T, BFloat16>));
  return reinterpret_cast<T*>(tensor.data) + index * tensor.cols;
}

// Calls `task` on the runs of [0, total), each `size` long but the last.
template <typename Task>
void for_each_chunk(int64_t total, int64_t size, Task task) {
  const int64_t count = ceil_div(total, size);
#pragma omp parallel for schedule(static) if (count > 1)
  for (int64_t index = 0; index < count; ++index) task(chunk(total, size, index));
}

template <typename Task>
void for_each_row(const Tensor& tensor, Task task) {
  for_each_chunk(tensor.rows, ceil_div(kElementsPerTask, tensor.cols), [&](Range rows) {
    for (int64_t index = rows.begin; index < rows.end; ++index) task(index);
  });
}

// For sums over rows: each task has its own columns, and takes the rows in order.
template <typename Task>
void for_each_column_band(const Tensor& tensor, Task task) {
  for_each_chunk(tensor.cols, tensor.cols > 512 ? 256 : 64, task);
}

}  // namespace tlcoord::cpu
