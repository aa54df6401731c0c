#pragma once

#include <cuda_runtime_api.h>

namespace tlcoord::cuda {

// Throws "CUDA failed to <doing>".
void check(cudaError_t status, const char* doing);

// For the result of a query.
bool is_ready(cudaError_t status);

}  // namespace tlcoord::cuda
