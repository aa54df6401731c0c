#pragma once

#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/store.h"
#include "worker/engine/device/cuda/cuda_device.h"

namespace tlcoord::cuda {

// Sets the variables that NCCL reads. Call it before any thread starts.
void configure_nccl(const Endpoint& self);

// Makes NCCL communicators. `store` and `device` must outlive the result.
Connect nccl_backend(const Endpoint& self, Store& store, CudaDevice& device);

}  // namespace tlcoord::cuda
