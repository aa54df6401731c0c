#include "worker/engine/device/cuda/check.h"

#include "common/base/error.h"

namespace tlcoord::cuda {

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) throw Error("CUDA failed to {}: {}", doing, cudaGetErrorString(status));
}

bool is_ready(cudaError_t status) {
  if (status != cudaErrorNotReady) check(status, "run a kernel");
  return status == cudaSuccess;
}

}  // namespace tlcoord::cuda
