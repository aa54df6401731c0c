// Moving tokens to and from their experts, and matmuls for experts that got only a few.

#include "worker/engine/device/cuda/kernels/common.cuh"

namespace tlcoord::cuda {
namespace {

// A block takes one token.
template <typename T, int N>
__global__ void dispatch_kernel(const T* __restrict__ x, const int32_t* places, const float* weights, int k,
                                int cols, T* __restrict__ routed) {
  const int64_t t = blockIdx.x;
  for (int col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
    const Floats<N> values = load<N>(x + t * cols + col);
    for (int j = 0; j < k; ++j) {
      const float weight = weights != nullptr ? weights[t * k + j] : 1;
      Floats<N> weighted;
      TL_EACH(i, N) weighted[i] = weight * values[i];
      store(weighted, routed + int64_t{places[t * k + j]} * cols + col);
    }
  }
}

template <typename T, int N>
__global__ void combine_kernel(const T* __restrict__ routed, const int32_t* places, const float* weights,
                               const T* residual, int k, int cols, T* y) {
  const int64_t t = blockIdx.x;
  for (int col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
    Floats<N> sums{};
    for (int j = 0; j < k; ++j) {
      const float weight = weights != nullptr ? weights[t * k + j] : 1;
      const Floats<N> terms = load<N>(routed + int64_t{places[t * k + j]} * cols + col);
      TL_EACH(i, N) sums[i] += weight * terms[i];
    }
    if (residual != nullptr) sums += load<N>(residual + t * cols + col);
    store(sums, y + t * cols + col);
  }
}

template <typename T, int N>
__global__ void dot_rows_kernel(const T* __restrict__ a, const T* __restrict__ b, int64_t rows, int cols,
                                float* dots) {
  const int64_t row = warp_in_grid();
  if (row >= rows) return;
  float sum = 0;
  for (int col = lane() * N; col < cols; col += kWarp * N) {
    const Floats<N> left = load<N>(a + row * cols + col);
    const Floats<N> right = load<N>(b + row * cols + col);
    TL_EACH(i, N) sum += left[i] * right[i];
  }
  sum = warp_reduce(sum);
  if (lane() == 0) dots[row] = sum;
}

constexpr int kTileRows = 4;
constexpr int kTileCols = 4;
constexpr int kMostStrips = 256;

// Up to kTileRows rows of one expert each. They travel as a kernel's argument, so they need no upload.
struct Strips {
  struct Strip {
    int32_t expert;
    int32_t first_row;
    int32_t rows;
  };
  Strip at[kMostStrips];
};

// A warp makes one tile of a strip's output. Its lanes divide the depth, so they read the weights in whole
// lines.
template <typename T, int N>
__global__ void thin_linear_kernel(Strips strips, const T* __restrict__ x, const T* __restrict__ weights,
                                   int depth, int cols, T* y) {
  const int first_col = warp_in_grid() * kTileCols;
  if (first_col >= cols) return;
  const Strips::Strip strip = strips.at[blockIdx.y];
  const T* own_weights = weights + (int64_t{strip.expert} * cols + first_col) * depth;
  float sums[kTileRows][kTileCols] = {};
  for (int at = lane() * N; at < depth; at += kWarp * N) {
    Floats<N> factors[kTileCols] = {};
    TL_EACH(c, kTileCols) {
      if (first_col + c < cols) factors[c] = load<N>(own_weights + int64_t{c} * depth + at);
    }
    TL_EACH(r, kTileRows) {
      if (r >= strip.rows) continue;
      const Floats<N> values = load<N>(x + int64_t{strip.first_row + r} * depth + at);
      TL_EACH(c, kTileCols) TL_EACH(i, N) sums[r][c] += values[i] * factors[c][i];
    }
  }
  TL_EACH(r, kTileRows) {
    if (r >= strip.rows) continue;
    TL_EACH(c, kTileCols) {
      const float sum = warp_reduce(sums[r][c]);
      if (lane() == 0 && first_col + c < cols)
        y[int64_t{strip.first_row + r} * cols + first_col + c] = static_cast<T>(sum);
    }
  }
}

}  // namespace

void dispatch_rows(Queue queue, Tensor x, Tensor places, Tensor weights, Tensor routed) {
  dispatch(x.dtype, {x, routed}, [&]<typename T>(T, auto n) {
    launch(queue, dispatch_kernel<T, n>, x.rows, threads_for(x.cols / n, kBlock), as<T>(x),
           as<int32_t>(places), as(weights), places.cols, x.cols, as<T>(routed));
  });
}

void combine_rows(Queue queue, Tensor routed, Tensor places, Tensor weights, Tensor residual, Tensor y) {
  dispatch(y.dtype, {routed, residual, y}, [&]<typename T>(T, auto n) {
    launch(queue, combine_kernel<T, n>, y.rows, threads_for(y.cols / n, kBlock), as<T>(routed),
           as<int32_t>(places), as(weights), as<T>(residual), places.cols, y.cols, as<T>(y));
  });
}

void dot_rows(Queue queue, Tensor a, Tensor b, Tensor dots) {
  dispatch(a.dtype, {a, b}, [&]<typename T>(T, auto n) {
    launch(queue, dot_rows_kernel<T, n>, ceil_div(a.rows, kWarpsPerBlock), kBlock, as<T>(a), as<T>(b), a.rows,
           a.cols, as(dots));
  });
}

void thin_grouped_linear(Queue queue, Tensor x, Tensor weights, ExpertGroups groups, Tensor y) {
  Strips strips{};
  int count = 0;
  const auto flush = [&] {
    dispatch(x.dtype, {x, weights}, [&]<typename T>(T, auto n) {
      launch(queue, thin_linear_kernel<T, n>, dim3(ceil_div(y.cols, kTileCols * kWarpsPerBlock), count),
             kBlock, strips, as<T>(x), as<T>(weights), x.cols, y.cols, as<T>(y));
    });
    count = 0;
  };
  for (const auto& [expert, rows] : groups) {
    for (int64_t first = rows.begin; first < rows.end; first += kTileRows) {
      strips.at[count++] = {static_cast<int32_t>(expert), static_cast<int32_t>(first),
                            static_cast<int32_t>(std::min<int64_t>(kTileRows, rows.end - first))};
      if (count == kMostStrips) flush();
    }
  }
  if (count > 0) flush();
}

}  // namespace tlcoord::cuda
