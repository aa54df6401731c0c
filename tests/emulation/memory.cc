// The CUDA runtime's devices and memory.

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "common/base/text.h"
#include "tests/emulation/gpu.h"

namespace tlcoord::emulation {
namespace {

constexpr size_t kMemoryBytes = size_t{2} << 30;

thread_local int selected = -1;
std::atomic<int> allocations = 0;

std::vector<std::string> visible_gpus() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return {"GPU-0"};
  return *list == '\0' ? std::vector<std::string>() : split(list, ',');
}

class Heap {
 public:
  void* allocate(size_t bytes) {
    current_gpu();
    void* data = nullptr;
    require(posix_memalign(&data, 256, bytes) == 0, "the host has memory");
    std::memset(data, 0xFF, std::min<size_t>(bytes, 4 << 20));  // NaN, since CUDA does not clear it
    ++allocations;
    add(data, bytes);
    return data;
  }

  void release(void* data) {
    remove(data);
    std::free(data);
  }

  void add(void* data, size_t bytes) {
    const std::lock_guard lock(mutex_);
    require(blocks_.emplace(static_cast<const char*>(data), bytes).second, "memory may be pinned only once");
  }

  void remove(void* data) {
    finish_all_streams();
    const std::lock_guard lock(mutex_);
    require(blocks_.erase(static_cast<const char*>(data)) == 1, "only what was allocated may be freed");
  }

  bool holds(const void* data, size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto* begin = static_cast<const char*>(data);
    auto block = blocks_.upper_bound(begin);
    return block-- != blocks_.begin() && begin + bytes <= block->first + block->second;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, size_t> blocks_;
};

Heap device_memory;
Heap pinned_memory;

}  // namespace

std::string current_gpu() {
  require(selected >= 0, "each thread must select its GPU, or it gets the first");
  return visible_gpus().at(selected);
}

void require_on_device(const void* data, size_t bytes) {
  require(device_memory.holds(data, bytes), "an operand must lie within one allocation on the device");
}

}  // namespace tlcoord::emulation

using namespace tlcoord::emulation;

int emulated_allocations() { return allocations; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return "an emulated error"; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= std::ssize(visible_gpus())) return cudaErrorInvalidDevice;
  selected = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = std::max(0, selected);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  if (size > kMemoryBytes) return cudaErrorMemoryAllocation;
  *devPtr = device_memory.allocate(size);
  return cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) {
  device_memory.release(devPtr);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
  *ptr = pinned_memory.allocate(size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* ptr) {
  pinned_memory.release(ptr);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned /*flags*/) {
  current_gpu();
  if (std::getenv("TL_EMULATED_PINNING_FAILS") != nullptr) return cudaErrorMemoryAllocation;
  require(size <= 1 << 27, "memory is pinned in pieces");
  pinned_memory.add(ptr, size);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* ptr) {
  pinned_memory.remove(ptr);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  require_on_device(devPtr, count);
  enqueue(stream, [=] { std::memset(devPtr, value, count); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Heap& from = kind == cudaMemcpyHostToDevice ? pinned_memory : device_memory;
  Heap& to = kind == cudaMemcpyDeviceToHost ? pinned_memory : device_memory;
  require(from.holds(src, count) && to.holds(dst, count),
          "a copy's ends must be of its kind, and pinned if on the host");
  require(!overlap(src, count, dst, count), "a copy's ends must not overlap");
  enqueue(stream, [=] { std::memcpy(dst, src, count); });
  return cudaSuccess;
}
