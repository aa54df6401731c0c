#pragma once

// Lets a C++ compiler take the real kernels. The build includes it ahead of each .cu file.

#define __shared__ static  // blocks run one at a time
#define __launch_bounds__(threads)

#include <cuda_runtime.h>
// After it, since it defines what this needs.
#include <cuda_bf16.h>

#include <cmath>
#include <cstring>
#include <tuple>

#include "tests/emulation/gpu.h"

// Of the thread that is running.
inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace tlcoord::emulation {

void run_grid(const cudaLaunchConfig_t& config, std::function<void()> kernel);
uint64_t shuffle(uint64_t bits, int lane_mask);
void wait_for_block();

template <typename... Parameters, typename... Arguments>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                          const Arguments&... arguments) {
  run_grid(*config,
           [kernel, copies = std::tuple<Parameters...>(arguments...)] { std::apply(kernel, copies); });
  return cudaSuccess;
}

}  // namespace tlcoord::emulation

#define cudaLaunchKernelEx ::tlcoord::emulation::launch_kernel
#define __syncthreads ::tlcoord::emulation::wait_for_block
#define __expf(x) expf(x)
#define __popc __builtin_popcount
#define __fdividef(x, y) ((x) / (y))

template <typename Value>
Value __shfl_xor_sync(unsigned mask, Value value, int lane_mask) {
  tlcoord::emulation::require(mask == 0xFFFFFFFF, "only whole warps' shuffles are emulated");
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  bits = tlcoord::emulation::shuffle(bits, lane_mask);
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}
