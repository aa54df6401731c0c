// The driver's NVML. TL_EMULATED_GPUS has a digit for each GPU, its compute capability, or an m for one
// with MIG on; without it the driver does not start. With TL_EMULATED_NEAR_CPU, that CPU is near the first
// GPU. With TL_EMULATED_BAD_MEMORY, the GPU of that number has had uncorrected memory errors.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kNotSupported = 3;
constexpr int kNoPermission = 4;

char* gpus() { return std::getenv("TL_EMULATED_GPUS"); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() { return gpus() != nullptr ? 0 : 9; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int /*result*/) { return "Driver Not Loaded"; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = std::strlen(gpus());
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, char** device) {
  *device = gpus() + index;
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, char** device) {
  return nvmlDeviceGetHandleByIndex_v2(std::strtoul(uuid + std::strlen("GPU-"), nullptr, 10), device);
}

int nvmlDeviceGetTotalEccErrors(const char* device, int error_type, int /*counter_type*/, uint64_t* count) {
  const char* bad = std::getenv("TL_EMULATED_BAD_MEMORY");
  const bool is_corrected = error_type == 0;
  *count = is_corrected || (bad != nullptr && std::strtol(bad, nullptr, 10) == device - gpus()) ? 2 : 0;
  return 0;
}

int nvmlDeviceGetRemappedRows(const char* /*device*/, unsigned* /*corrected*/, unsigned* /*uncorrected*/,
                              unsigned* /*is_pending*/, unsigned* /*has_failed*/) {
  return kNotSupported;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(const char* /*device*/, uint64_t* reasons) {
  *reasons = 1;  // it is idle
  return 0;
}

int nvmlDeviceGetUUID(const char* device, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "GPU-%td-emulated", device - gpus());
  return 0;
}

int nvmlDeviceGetName(const char* /*device*/, char* name, unsigned length) {
  std::snprintf(name, length, "Emulated GPU");
  return 0;
}

int nvmlDeviceGetMigMode(const char* device, unsigned* current, unsigned* pending) {
  if (*device == '7') return kNotSupported;
  *current = *pending = *device == 'm' ? 1 : 0;
  return 0;
}

int nvmlDeviceGetCpuAffinity(const char* device, unsigned words, uint64_t* mask) {
  const char* near = std::getenv("TL_EMULATED_NEAR_CPU");
  if (near == nullptr || device != gpus()) return kNotSupported;
  const long cpu = std::strtol(near, nullptr, 10);
  std::memset(mask, 0, words * sizeof *mask);
  mask[cpu / 64] = uint64_t{1} << cpu % 64;
  return 0;
}

int nvmlDeviceGetMemoryInfo(const char* device, uint64_t* total_free_used) {
  if (*device == 'm') return kNoPermission;
  total_free_used[0] = total_free_used[1] = uint64_t{4} << 30;
  total_free_used[2] = 0;
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(const char* device, int* major, int* minor) {
  *major = *device - '0';
  *minor = 0;
  return 0;
}
}
#pragma GCC visibility pop
