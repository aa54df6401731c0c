#pragma once

// What all kernels are written with. They use no more of CUDA than blocks, threads, static shared memory and
// shuffles, so that the tests can run them on a CPU.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <initializer_list>
#include <type_traits>

#include "worker/engine/device/cuda/check.h"
#include "worker/engine/device/cuda/kernels/kernels.h"

namespace tlcoord::cuda {

using Half = __nv_bfloat16;

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;
inline constexpr int kWarpsPerBlock = kBlock / kWarp;

template <typename T = float>
T* as(const Tensor& tensor) {
  return reinterpret_cast<T*>(tensor.data);
}

template <typename... Parameters, typename... Arguments>
void launch(const Queue& queue, void (*kernel)(Parameters...), dim3 grid, int64_t threads,
            const Arguments&... arguments) {
  const cudaLaunchConfig_t config{.gridDim = grid, .blockDim = dim3(threads), .stream = queue.stream};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

// Enough whole warps for `work` items, within `most` threads.
inline int64_t threads_for(int64_t work, int64_t most) { return std::min(most, round_up(work, kWarp)); }

// Calls body(T(), N): a kernel's element type, and how many neighbours a thread takes at once. That is 8
// where all `tensors`' rows allow 16-byte accesses, else 1.
template <typename Body>
void dispatch(DType dtype, std::initializer_list<Tensor> tensors, Body body) {
  bool is_aligned = true;
  for (const Tensor& tensor : tensors)
    is_aligned &= tensor.cols % 8 == 0 && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
  const auto with_type = [&](auto element) {
    if (is_aligned) {
      body(element, std::integral_constant<int, 8>());
    } else {
      body(element, std::integral_constant<int, 1>());
    }
  };
  if (dtype == DType::kBFloat16) {
    with_type(Half());
  } else {
    with_type(float());
  }
}

// The same for a kernel that reads `weights` of 16 bits and writes fp32. T is the type of the weights.
template <typename Body>
void dispatch_widening(const Tensor& weights, const Tensor& wide, Body body) {
  TL_ASSERT(size_of(weights.dtype) == 2 && wide.dtype == DType::kFloat32);
  dispatch(weights.dtype, {weights, wide}, [&]<typename T>(T, auto n) {
    body(std::conditional_t<std::is_same_v<T, Half>, Half, __half>(), n);
  });
}

// N neighbours, as they lie in memory.
template <typename T, int N>
struct alignas(N == 1 ? sizeof(T) : 16) Pack {
  T at[N];

  __device__ T& operator[](int index) { return at[index]; }
  __device__ const T& operator[](int index) const { return at[index]; }
};

template <int N>
using Floats = Pack<float, N>;

#define TL_EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// Copies whole 16-byte words, which the compiler would otherwise take apart.
template <typename T, int N>
__device__ void move(const Pack<T, N>& from, Pack<T, N>& to) {
  if constexpr (N == 1) {
    to = from;
  } else {
    TL_EACH(i, int{sizeof(from) / 16})
    reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  }
}

template <int N, typename T>
__device__ Pack<T, N> fetch(const T* from) {
  Pack<T, N> pack;
  move(*reinterpret_cast<const Pack<T, N>*>(from), pack);
  return pack;
}

template <typename T, int N>
__device__ Floats<N> widen(const Pack<T, N>& pack) {
  Floats<N> values;
  TL_EACH(i, N) values[i] = static_cast<float>(pack[i]);
  return values;
}

template <int N, typename T>
__device__ Floats<N> load(const T* from) {
  return widen(fetch<N>(from));
}

template <typename T, int N>
__device__ void store(const Floats<N>& values, T* to) {
  Pack<T, N> pack;
  if constexpr (std::is_same_v<T, Half> && N > 1) {
    TL_EACH(i, N / 2)
    reinterpret_cast<__nv_bfloat162*>(&pack)[i] = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
  } else {
    TL_EACH(i, N) pack[i] = static_cast<T>(values[i]);
  }
  move(pack, *reinterpret_cast<Pack<T, N>*>(to));
}

template <int N>
__device__ void operator+=(Floats<N>& sums, const Floats<N>& terms) {
  TL_EACH(i, N) sums[i] += terms[i];
}

template <int N>
__device__ void add_to(Floats<N> terms, float* sums) {
  terms += load<N>(sums);
  store(terms, sums);
}

// Along x.
__device__ inline int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t warp_in_grid() { return thread_in_grid() / kWarp; }
__device__ inline int lane() { return threadIdx.x % kWarp; }

struct Sum {
  template <typename V>
  __device__ V operator()(V a, V b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every thread of the warp takes part, and gets the result.
template <typename V, typename Combine = Sum>
__device__ V warp_reduce(V value, Combine combine = {}) {
  TL_EACH(round, 5) value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, 16 >> round));
  return value;
}

// Likewise for the block, and for each of `values`.
template <typename V, int kCount, typename Combine = Sum>
__device__ void block_reduce(V (&values)[kCount], Combine combine = {}) {
  __shared__ V by_warp[kWarp][kCount];
  TL_EACH(i, kCount) {
    values[i] = warp_reduce(values[i], combine);
    if (lane() == 0) by_warp[threadIdx.x / kWarp][i] = values[i];
  }
  __syncthreads();
  TL_EACH(i, kCount) values[i] = by_warp[0][i];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) {
    TL_EACH(i, kCount) values[i] = combine(values[i], by_warp[warp][i]);
  }
  __syncthreads();
}

}  // namespace tlcoord::cuda
