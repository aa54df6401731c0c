#include "worker/engine/device/cuda/cuda_device.h"

#include <cstring>

#include "common/base/units.h"
#include "worker/engine/device/cuda/check.h"
#include "worker/engine/device/cuda/kernels/kernels.h"

namespace tlcoord::cuda {

CudaDevice::CudaDevice(std::function<void(const std::string&)> notify)
    : model_kernels_(queue_, *this, std::move(notify)) {
  check(cudaGetDevice(&gpu_), "name its GPU");
}

DeviceMemory CudaDevice::take_memory(int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "count its memory");
    throw Error(
        "the GPU has {} free of {}, and {} more are needed; if another program shares it, set "
        "resources.max_memory_per_device",
        format_size(free), format_size(total), format_size(bytes));
  }
  check(status, "allocate memory");
  DeviceMemory owner(static_cast<std::byte*>(memory), cudaFree);
  check(cudaMemsetAsync(memory, 0, bytes, compute_.handle()), "clear memory");
  return owner;
}

void CudaDevice::drain() {
  for (CudaStream* stream : {&compute_, &communication_, &tp_, &to_host_, &from_host_}) stream->drain();
  alarm_.clear();
}

void CudaDevice::download_aside(const std::vector<Download>& downloads) {
  const std::lock_guard lock(aside_mutex_);
  check(cudaSetDevice(gpu_), "select the GPU");
  for (const auto& [from, to] : downloads) {
    const std::byte* source = from.data;
    for (const std::span<std::byte> piece :
         pinned_pieces(std::span(static_cast<std::byte*>(to), from.bytes()))) {
      check(cudaMemcpyAsync(piece.data(), source, piece.size(), cudaMemcpyDeviceToHost, aside_.handle()),
            "download");
      source += piece.size();
    }
  }
  aside_.drain();  // so that no copy is still writing to the targets after an error
  alarm_.throw_if_raised();
}

std::shared_ptr<void> CudaDevice::pin(std::span<std::byte> host) {
  check(cudaSetDevice(gpu_), "select the GPU");
  const auto pins = std::make_shared<std::vector<std::shared_ptr<void>>>();
  for (const std::span<std::byte> piece : pinned_pieces(host)) {
    check(cudaHostRegister(piece.data(), piece.size(), cudaHostRegisterDefault), "pin host memory");
    pins->emplace_back(piece.data(), [gpu = gpu_](void* pinned) {
      cudaSetDevice(gpu);  // any thread may be the last owner
      cudaHostUnregister(pinned);
    });
  }
  return pins;
}

std::unique_ptr<Uploader> CudaDevice::make_uploader() { return std::make_unique<CudaUploader>(alarm_, gpu_); }

std::shared_ptr<std::byte> CudaDevice::allocate_on_host(int64_t bytes) {
  std::shared_ptr<std::byte> memory = allocate_pinned(bytes);
  std::memset(memory.get(), 0, bytes);
  return memory;
}

void CudaDevice::offload(Tensor from, std::byte* host) {
  to_host_.wait_for(compute_);
  check(cudaMemcpyAsync(host, from.data, from.bytes(), cudaMemcpyDeviceToHost, to_host_.handle()),
        "download");
}

void CudaDevice::fetch(const std::byte* host, Tensor to) {
  from_host_.wait_for(compute_);
  check(cudaMemcpyAsync(to.data, host, to.bytes(), cudaMemcpyHostToDevice, from_host_.handle()), "upload");
}

void CudaDevice::await_offload() {
  compute_.wait_for(to_host_);
  compute_.wait_for(from_host_);
}

void CudaDevice::clear(Tensor tensor) {
  check(cudaMemsetAsync(tensor.data, 0, tensor.bytes(), queue_.stream), "clear memory");
}

void CudaDevice::copy(Tensor from, Tensor to) {
  TL_ASSERT(from.elements() == to.elements());
  if (from.dtype != to.dtype) return copy_rows(queue_, from, to, from.cols);
  check(cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDeviceToDevice, queue_.stream), "copy");
}

void CudaDevice::copy_columns(Tensor from, Range cols, Tensor to, int64_t at) {
  cuda::copy_columns(queue_, from, cols, to, at);
}

}  // namespace tlcoord::cuda
