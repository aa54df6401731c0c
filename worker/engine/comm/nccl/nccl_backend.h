#pragma once

#include "common/base/notify.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/store.h"
#include "worker/engine/device/cuda/cuda_device.h"

namespace tlcoord::cuda {

// Makes NCCL communicators. `store` and `device` must outlive the result.
Connect nccl_backend(const Endpoint& self, Store& store, CudaDevice& device, const Notify& notify);

}  // namespace tlcoord::cuda
