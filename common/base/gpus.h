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
  std::string selector;  // its entry in CUDA_VISIBLE_DEVICES, else its id
};

struct GpuSurvey {
  std::vector<Gpu> gpus;
  std::string why_none;  // what is missing, and the cure
};

// The GPUs that this process may use. It asks the driver's NVML, which it loads only now and which takes none
// of their memory.
GpuSurvey find_gpus();

// Whether `why_none` tells of a machine that was meant to have GPUs.
bool is_unexpected(const std::string& why_none);

// What a plan may fill. The rest is for CUDA's context and its libraries' own buffers.
constexpr int64_t usable_gpu_memory(int64_t memory_bytes) {
  return memory_bytes - std::clamp<int64_t>(memory_bytes / 16, 1 << 30, int64_t{4} << 30);
}

}  // namespace tlcoord
