#include "worker/engine/device/cuda/kernels/column_sums.cuh"

namespace tlcoord::cuda {
namespace {

constexpr int kRowsAtOnce = 2;

struct NormStats {
  float mean;
  float inverse_deviation;

  __device__ float normalise(float x) const { return (x - mean) * inverse_deviation; }
};

template <int N, typename T>
__device__ Floats<N> load_gains(const T* gain, float offset) {
  Floats<N> gains = load<N>(gain);
  TL_EACH(i, N) gains[i] += offset;
  return gains;
}

// A warp to a row. Its second and third reading come from the cache.
template <typename T, int N>
__global__ void norm_kernel(const T* __restrict__ x, int64_t rows, int cols, const T* __restrict__ gain,
                            float gain_offset, const T* __restrict__ bias, float epsilon, T* __restrict__ y,
                            NormStats* stats) {
  const int64_t row = warp_in_grid();
  if (row >= rows) return;
  const T* in = x + row * cols;
  float sum = 0;
#pragma unroll 4
  for (int col = lane() * N; bias != nullptr && col < cols; col += kWarp * N) {
    const Floats<N> values = load<N>(in + col);
    TL_EACH(i, N) sum += values[i];
  }
  const float mean = warp_reduce(sum) / cols;
  float squares = 0;
  for (int col = lane() * N; col < cols; col += kWarp * N) {
    const Floats<N> values = load<N>(in + col);
    TL_EACH(i, N) squares += (values[i] - mean) * (values[i] - mean);
  }
  const NormStats own{mean, 1 / sqrtf(warp_reduce(squares) / cols + epsilon)};
  if (lane() == 0) stats[row] = own;
  for (int col = lane() * N; col < cols; col += kWarp * N) {
    Floats<N> values = load<N>(in + col);
    const Floats<N> gains = load_gains<N>(gain + col, gain_offset);
    const Floats<N> biases = bias != nullptr ? load<N>(bias + col) : Floats<N>{};
    TL_EACH(i, N) values[i] = own.normalise(values[i]) * gains[i] + biases[i];
    store(values, y + row * cols + col);
  }
}

template <typename T>
struct Backward {
  const T* dy;
  const T* x;
  const T* gain;
  float gain_offset;
  const NormStats* stats;
  int64_t rows;
  int cols;
  bool is_centred;
  bool accumulate;
  T* dx;
  float* partial_d_gain;
  float* partial_d_bias;
};

// What one thread reads of one row. It is all zero outside the matrix.
template <typename T, int N>
struct RowPart {
  Pack<T, N> dy{};
  Pack<T, N> x{};
  NormStats stats{};

  __device__ void read(const Backward<T>& in, int64_t row, int col) {
    if (row >= in.rows || col >= in.cols) return;
    dy = fetch<N>(in.dy + row * in.cols + col);
    x = fetch<N>(in.x + row * in.cols + col);
    stats = in.stats[row];
  }
  __device__ float normalised(int i) const { return stats.normalise(static_cast<float>(x[i])); }

  // The two sums over a row that dx needs.
  __device__ void add_terms(const Floats<N>& gains, float* sums) const {
    TL_EACH(i, N) {
      const float scaled = static_cast<float>(dy[i]) * gains[i];
      sums[0] += scaled;
      sums[1] += scaled * normalised(i);
    }
  }
};

template <typename T, int N>
__global__ void __launch_bounds__(kMostBandThreads) norm_backward_kernel(Backward<T> in) {
  const int col = thread_in_grid() * N;
  const Floats<N> gains = col < in.cols ? load_gains<N>(in.gain + col, in.gain_offset) : Floats<N>{};
  const float share = 1.0F / in.cols;
  Floats<N> d_gain{};
  Floats<N> d_bias{};
  for (int64_t top = blockIdx.y * kRowsAtOnce; top < in.rows; top += gridDim.y * kRowsAtOnce) {
    RowPart<T, N> parts[kRowsAtOnce];
    Pack<T, N> before[kRowsAtOnce] = {};
    TL_EACH(r, kRowsAtOnce) {
      parts[r].read(in, top + r, col);
      if (in.accumulate && top + r < in.rows && col < in.cols)
        before[r] = fetch<N>(in.dx + (top + r) * in.cols + col);
    }
    float sums[2 * kRowsAtOnce] = {};
    TL_EACH(r, kRowsAtOnce) parts[r].add_terms(gains, sums + 2 * r);
    // Where a row is wider than a block, each of its blocks also reads the others' columns.
    for (unsigned step = 1; step < gridDim.x; ++step) {
      const int other = ((blockIdx.x + step) % gridDim.x * blockDim.x + threadIdx.x) * N;
      TL_EACH(r, kRowsAtOnce) {
        RowPart<T, N> part;
        part.read(in, top + r, other);
        if (other < in.cols) part.add_terms(load_gains<N>(in.gain + other, in.gain_offset), sums + 2 * r);
      }
    }
    block_reduce(sums);
    TL_EACH(r, kRowsAtOnce) {
      Floats<N> dx = widen(before[r]);
      TL_EACH(i, N) {
        const float dy = static_cast<float>(parts[r].dy[i]);
        const float normalised = parts[r].normalised(i);
        dx[i] +=
            (dy * gains[i] - ((in.is_centred ? sums[2 * r] : 0) + normalised * sums[2 * r + 1]) * share) *
            parts[r].stats.inverse_deviation;
        d_gain[i] += dy * normalised;
        d_bias[i] += dy;
      }
      if (top + r < in.rows && col < in.cols) store(dx, in.dx + (top + r) * in.cols + col);
    }
  }
  if (col >= in.cols) return;
  store(d_gain, in.partial_d_gain + int64_t{blockIdx.y} * in.cols + col);
  store(d_bias, in.partial_d_bias + int64_t{blockIdx.y} * in.cols + col);
}

}  // namespace

void norm(Queue queue, Tensor x, Tensor gain, float gain_offset, Tensor bias, float epsilon, Tensor y,
          Tensor stats) {
  dispatch(x.dtype, {x, gain, bias, y}, [&]<typename T>(T, auto n) {
    launch(queue, norm_kernel<T, n>, ceil_div(x.rows, kWarpsPerBlock), kBlock, as<T>(x), x.rows, x.cols,
           as<T>(gain), gain_offset, as<T>(bias), epsilon, as<T>(y), as<NormStats>(stats));
  });
}

void norm_backward(Queue queue, Tensor dy, Tensor x, Tensor stats, Weight gain, float gain_offset,
                   Weight bias, Tensor dx, bool accumulate) {
  dispatch(x.dtype, {dy, x, gain.value, dx}, [&]<typename T>(T, auto n) {
    const Bands bands(queue, x, n, kRowsAtOnce);
    const Tensor of_gain = queue.take(DType::kFloat32, bands.count, x.cols);
    const Tensor of_bias = queue.take(DType::kFloat32, bands.count, x.cols);
    launch(queue, norm_backward_kernel<T, n>, bands.grid, bands.threads,
           Backward<T>{as<T>(dy), as<T>(x), as<T>(gain.value), gain_offset, as<NormStats>(stats), x.rows,
                       static_cast<int>(x.cols), static_cast<bool>(bias.value), accumulate, as<T>(dx),
                       as(of_gain), as(of_bias)});
    if (gain.gradient) add_partial_sums(queue, of_gain, gain.gradient);
    if (bias.gradient) add_partial_sums(queue, of_bias, bias.gradient);
  });
}

}  // namespace tlcoord::cuda
