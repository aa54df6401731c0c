#pragma once

#include "worker/engine/device/cuda/kernels/common.cuh"

namespace tlcoord::cuda {

inline constexpr int kMostBandThreads = 512;

// The grid of a kernel that sums over rows. A thread owns N columns; blockIdx.y is its band, which takes
// every gridDim.y-th run of rows and leaves one row of partial sums.
struct Bands {
  Bands(const Queue& queue, const Tensor& x, int per_thread, int64_t rows_at_once) {
    constexpr int64_t kThreadsToFillAGpu = 96 << 10;
    const int64_t owners = x.cols / per_thread;
    threads = threads_for(even_part(owners, kMostBandThreads), kMostBandThreads);
    const int64_t tiles = ceil_div(owners, threads);
    const int64_t that_fit = queue.scratch.bytes() / (4 * x.cols * size_of(DType::kFloat32));
    count = std::max<int64_t>(
        1, std::min({kThreadsToFillAGpu / (tiles * threads), ceil_div(x.rows, rows_at_once), that_fit}));
    grid = dim3(tiles, count);
  }

  int64_t count;
  int64_t threads;
  dim3 grid;
};

// sums += the sum of the rows of `partial_sums`
void add_partial_sums(const Queue& queue, Tensor partial_sums, Tensor sums);

}  // namespace tlcoord::cuda
