#pragma once

#include <cuda_runtime_api.h>

#include "worker/engine/device/tensor.h"

namespace tlcoord::cuda {

// Where kernels run, and the memory that each may use until the next begins. It is passed by value, so what
// one call takes is free again for the next.
struct Queue {
  cudaStream_t stream = nullptr;
  Tensor scratch;  // bytes

  Tensor take(DType dtype, int64_t rows, int64_t cols) {
    const Tensor taken{scratch.data, dtype, rows, cols};
    scratch = scratch.flat({round_up(taken.bytes(), 256), scratch.elements()});
    return taken;
  }
};

}  // namespace tlcoord::cuda
