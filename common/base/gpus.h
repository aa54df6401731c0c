#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace tlcoord {

struct Gpu {
  int id = 0;  // as nvidia-smi numbers them
  std::string uuid;
  std::string name;
  int64_t memory_bytes = 0;
  std::string selector;        // its entry in CUDA_VISIBLE_DEVICES, else its id or UUID
  int compute_capability = 0;  // 90 stands for 9.0
  std::vector<int> near_cpus;  // those of its NUMA node that this process may use
};

struct GpuSurvey {
  std::vector<Gpu> gpus;
  std::vector<std::string> left_out;  // why each of the machine's other GPUs cannot be used
  std::string why_none;               // what is missing, and the cure
};

// The GPUs that this process may use. It asks the driver's NVML, which it loads only now and which takes none
// of their memory.
GpuSurvey find_gpus();

// What NVML knows to be wrong with the GPU, as the rest of a sentence about it, or "".
std::string find_gpu_fault(const std::string& uuid);

// Whether `why_none` tells of a machine that was meant to have GPUs.
bool is_unexpected(const std::string& why_none);

// Why the built-in engine cannot run on such a GPU, or "". A user's program may have any.
std::string why_too_old(const std::string& name, int compute_capability);

// What a rank's arenas and communicators may fill. The rest is for CUDA's context and the libraries' kernels.
constexpr int64_t usable_gpu_memory(int64_t memory_bytes) {
  return memory_bytes - std::clamp<int64_t>(memory_bytes / 32, 1 << 30, int64_t{3} << 30);
}

}  // namespace tlcoord
