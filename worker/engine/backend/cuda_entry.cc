#include "worker/engine/backend/backend.h"
#include "worker/engine/comm/nccl/environment.h"
#include "worker/engine/comm/nccl/nccl_backend.h"
#include "worker/engine/device/cuda/check.h"

namespace tlcoord {
namespace {

void select_gpu(const BackendOptions& options) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary) {
    throw InputError("the NVIDIA driver on {} is missing, or too old for CUDA {}; install a newer one",
                     options.self.node, CUDART_VERSION / 1000);
  }
  if (status != cudaErrorNoDevice) cuda::check(status, "start");
  if (options.gpu >= count) {
    throw InputError(
        "the device is missing on {}: CUDA does not find the GPU that its worker offered; check nvidia-smi, "
        "and restart the worker",
        options.self.node);
  }
  cuda::check(cudaSetDevice(options.gpu), "select the GPU");
}

}  // namespace

void tlcoord_open_cuda(const BackendOptions& options, Backend& backend) {
  cuda::configure_nccl(options.self);
  select_gpu(options);
  auto device = std::make_unique<cuda::CudaDevice>(options.notify);
  backend.reconnect = [&device = *device](const BackendOptions& attempt) {
    return cuda::nccl_backend(attempt.self, attempt.store, device, attempt.notify);
  };
  backend.device = std::move(device);
}

}  // namespace tlcoord
