// Copies and sums of rows.

#include "worker/engine/device/cuda/kernels/column_sums.cuh"

namespace tlcoord::cuda {
namespace {

constexpr int kRowsAtOnce = 8;
constexpr int kSlices = 16;

template <typename T, int N>
__global__ void copy_rows_kernel(const float* from, int64_t count, int64_t cols, T* to, int64_t row_stride) {
  const int64_t at = thread_in_grid() * N;
  if (at < count) store(load<N>(from + at), to + at / cols * row_stride + at % cols);
}

template <typename T, int N>
__global__ void widen_kernel(const T* from, int64_t count, float* to) {
  const int64_t at = thread_in_grid() * N;
  if (at < count) store(load<N>(from + at), to + at);
}

template <typename T, int N>
__global__ void add_strided_rows_kernel(const T* from, int64_t row_stride, int64_t count, int64_t cols,
                                        float* sums) {
  const int64_t at = thread_in_grid() * N;
  if (at < count) add_to(load<N>(from + at / cols * row_stride + at % cols), sums + at);
}

template <typename T, int N>
__global__ void copy_columns_kernel(const T* from, int64_t from_stride, int64_t count, int64_t cols, T* to,
                                    int64_t to_stride) {
  const int64_t at = thread_in_grid() * N;
  if (at < count)
    store(load<N>(from + at / cols * from_stride + at % cols), to + at / cols * to_stride + at % cols);
}

// With one band, `out` is the sums themselves.
template <typename T, int N>
__global__ void __launch_bounds__(kMostBandThreads)
    add_rows_kernel(const T* __restrict__ x, int64_t rows, int64_t cols, float* out) {
  const int64_t col = thread_in_grid() * N;
  if (col >= cols) return;
  Floats<N> sums{};
  for (int64_t top = blockIdx.y * kRowsAtOnce; top < rows; top += gridDim.y * kRowsAtOnce) {
    Pack<T, N> terms[kRowsAtOnce] = {};
    TL_EACH(r, kRowsAtOnce) {
      if (top + r < rows) terms[r] = fetch<N>(x + (top + r) * cols + col);
    }
    TL_EACH(r, kRowsAtOnce) sums += widen(terms[r]);
  }
  gridDim.y == 1 ? add_to(sums, out + col) : store(sums, out + blockIdx.y * cols + col);
}

// A block has 32 columns, and each of its warps a slice of the rows.
__global__ void add_partial_sums_kernel(const float* __restrict__ partial_sums, int64_t rows, int64_t cols,
                                        float* sums) {
  __shared__ float by_slice[kSlices][kWarp];
  const int64_t col = int64_t{blockIdx.x} * kWarp + lane();
  const int slice = threadIdx.x / kWarp;
  float sum = 0;
  if (col < cols) {
#pragma unroll 16
    for (int64_t row = slice; row < rows; row += kSlices) sum += partial_sums[row * cols + col];
  }
  by_slice[slice][lane()] = sum;
  __syncthreads();
  if (slice > 0 || col >= cols) return;
  for (int other = 1; other < kSlices; ++other) sum += by_slice[other][lane()];
  sums[col] += sum;
}

}  // namespace

void copy_rows(Queue queue, Tensor from, Tensor to, int64_t row_stride) {
  TL_ASSERT(from.dtype == DType::kFloat32);
  dispatch(to.dtype, {from, {to.data, to.dtype, 1, row_stride}}, [&]<typename T>(T, auto n) {
    launch(queue, copy_rows_kernel<T, n>, ceil_div(from.elements(), n * kBlock), kBlock, as(from),
           from.elements(), from.cols, as<T>(to), row_stride);
  });
}

void widen_weights(Queue queue, Tensor from, Tensor to) {
  dispatch_widening(from, to, [&]<typename T>(T, auto n) {
    launch(queue, widen_kernel<T, n>, ceil_div(from.elements(), n * kBlock), kBlock, as<T>(from),
           from.elements(), as(to));
  });
}

void add_strided_rows(Queue queue, Tensor from, int64_t row_stride, Tensor sums) {
  dispatch(from.dtype, {{from.data, from.dtype, 1, row_stride}, sums}, [&]<typename T>(T, auto n) {
    launch(queue, add_strided_rows_kernel<T, n>, ceil_div(sums.elements(), n * kBlock), kBlock, as<T>(from),
           row_stride, sums.elements(), sums.cols, as(sums));
  });
}

void copy_columns(Queue queue, Tensor from, Range cols, Tensor to, int64_t at) {
  const Tensor source = from.flat(cols);
  const Tensor target = to.flat({at, at + cols.size()});
  const int64_t count = from.rows * cols.size();
  dispatch(to.dtype, {from, to, source, target}, [&]<typename T>(T, auto n) {
    launch(queue, copy_columns_kernel<T, n>, ceil_div(count, n * kBlock), kBlock, as<T>(source), from.cols,
           count, cols.size(), as<T>(target), to.cols);
  });
}

void add_partial_sums(const Queue& queue, Tensor partial_sums, Tensor sums) {
  launch(queue, add_partial_sums_kernel, ceil_div(partial_sums.cols, kWarp), kSlices * kWarp,
         as(partial_sums), partial_sums.rows, partial_sums.cols, as(sums));
}

void add_rows(Queue queue, Tensor x, Tensor sums) {
  dispatch(x.dtype, {x, sums}, [&]<typename T>(T, auto n) {
    const Bands bands(queue, x, n, kRowsAtOnce);
    const Tensor out = bands.count == 1 ? sums : queue.take(DType::kFloat32, bands.count, x.cols);
    launch(queue, add_rows_kernel<T, n>, bands.grid, bands.threads, as<T>(x), x.rows, x.cols, as(out));
    if (bands.count > 1) add_partial_sums(queue, out, sums);
  });
}

}  // namespace tlcoord::cuda
