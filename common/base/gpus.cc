#include "common/base/gpus.h"

#include <dlfcn.h>
#include <sched.h>

#include <array>
#include <cstdlib>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

constexpr int kLeastComputeCapability = 80;  // for bf16
constexpr const char* kNoDriver = "the NVIDIA driver is missing (there is no libnvidia-ml.so.1)";
constexpr const char* kAllHidden = "every device is hidden, since CUDA_VISIBLE_DEVICES is empty";

// NVML comes with the driver, and its header only with the toolkit. Its functions return 0 for success.
class Nvml {
 public:
  Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL)) {
    if (library_ == nullptr) throw Error("{}", kNoDriver);
    call("nvmlInit_v2");
  }
  ~Nvml() { function<int()>("nvmlShutdown")(); }

  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int status = function<int(Arguments...)>(name)(arguments...); status != 0) {
      throw Error("the NVIDIA driver does not work ({}: {}); see nvidia-smi", name,
                  function<const char*(int)>("nvmlErrorString")(status));
    }
  }

  // For what not every GPU has.
  template <typename... Arguments>
  bool try_call(const char* name, Arguments... arguments) const {
    return function<int(Arguments...)>(name)(arguments...) == 0;
  }

  std::string text(const char* name, void* device) const {
    std::array<char, 128> buffer{};
    call(name, device, buffer.data(), unsigned{buffer.size() - 1});
    return printable(buffer.data());
  }

 private:
  template <typename Signature>
  Signature* function(const char* name) const {
    void* address = dlsym(library_, name);
    if (address == nullptr)
      throw Error("the NVIDIA driver is too old (it lacks {}); install a newer one", name);
    return reinterpret_cast<Signature*>(address);
  }

  void* library_;
};

bool has_mig_on(const Nvml& nvml, void* device) {
  unsigned current = 0;
  unsigned pending = 0;
  return nvml.try_call("nvmlDeviceGetMigMode", device, &current, &pending) && current != 0;
}

std::vector<int> cpus_near(const Nvml& nvml, void* device) {
  cpu_set_t near{};  // NVML's mask has the same layout
  cpu_set_t allowed{};
  if (!nvml.try_call("nvmlDeviceGetCpuAffinity", device, unsigned{sizeof near / sizeof(uint64_t)}, &near) ||
      sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return {};
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &near) && CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

// Throws if the GPU cannot be used. It then keeps its UUID, where that could be read.
void describe(const Nvml& nvml, Gpu& gpu) {
  void* device = nullptr;
  nvml.call("nvmlDeviceGetHandleByIndex_v2", static_cast<unsigned>(gpu.id), &device);
  gpu.uuid = nvml.text("nvmlDeviceGetUUID", device);
  gpu.name = nvml.text("nvmlDeviceGetName", device);
  // Before the question about memory, which under MIG fails for want of privileges.
  if (has_mig_on(nvml, device)) {
    throw Error("MIG is on for GPU {0} ({1}), and tlcoord needs whole GPUs; run 'nvidia-smi -i {0} -mig 0'",
                gpu.id, gpu.name);
  }
  std::array<uint64_t, 3> total_free_used{};
  nvml.call("nvmlDeviceGetMemoryInfo", device, total_free_used.data());
  gpu.memory_bytes = static_cast<int64_t>(total_free_used[0]);
  int major = 0;
  int minor = 0;
  nvml.call("nvmlDeviceGetCudaComputeCapability", device, &major, &minor);
  gpu.compute_capability = 10 * major + minor;
  gpu.near_cpus = cpus_near(nvml, device);
}

// As in CUDA, entries are numbers or the starts of UUIDs, and the list ends at one that names nothing.
std::vector<Gpu> select(const std::vector<Gpu>& all, std::string_view visible) {
  std::vector<Gpu> chosen;
  for (const std::string& entry : split(visible, ',')) {
    const auto is_named = [name = trim(entry)](const Gpu& gpu) {
      return name.starts_with("GPU-") ? gpu.uuid.starts_with(name) : parse_integer(name) == gpu.id;
    };
    if (std::count_if(all.begin(), all.end(), is_named) != 1 ||
        std::any_of(chosen.begin(), chosen.end(), is_named))
      break;
    chosen.emplace_back(*std::find_if(all.begin(), all.end(), is_named)).selector = trim(entry);
  }
  return chosen;
}

GpuSurvey survey_gpus() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') throw Error("{}", kAllHidden);
  const Nvml nvml;
  unsigned count = 0;
  nvml.call("nvmlDeviceGetCount_v2", &count);
  if (count == 0) throw Error("the device is missing: the driver finds no GPU");
  if (visible != nullptr && trim(visible).starts_with("MIG-"))
    throw Error("CUDA_VISIBLE_DEVICES names a MIG instance, and tlcoord needs whole GPUs; turn MIG off");
  std::vector<Gpu> gpus;
  std::vector<std::string> problems(count);
  for (unsigned id = 0; id < count; ++id) {
    try {
      describe(nvml, gpus.emplace_back(Gpu{static_cast<int>(id)}));
    } catch (const Error& error) {
      problems[id] = error.what();  // it keeps its place in CUDA_VISIBLE_DEVICES
    }
  }
  // CUDA may not count a GPU that cannot be used, and would then number the others differently.
  const bool are_all_usable = std::ranges::all_of(problems, &std::string::empty);
  for (Gpu& gpu : gpus) gpu.selector = are_all_usable ? std::to_string(gpu.id) : gpu.uuid;
  if (visible != nullptr) gpus = select(gpus, visible);
  if (gpus.empty()) {
    throw Error("the device is missing: CUDA_VISIBLE_DEVICES is '{}', which names none of the {}",
                printable(visible), count_of(count, "GPU"));
  }
  GpuSurvey survey;
  for (const Gpu& gpu : gpus) {
    if (problems[gpu.id].empty()) {
      survey.gpus.push_back(gpu);
    } else {
      survey.left_out.push_back(problems[gpu.id]);
    }
  }
  if (survey.gpus.empty()) throw Error("{}", survey.left_out.front());
  return survey;
}

}  // namespace

std::string why_too_old(const std::string& name, int compute_capability) {
  if (compute_capability == 0 || compute_capability >= kLeastComputeCapability) return "";
  return fmt::format("the device is too old: {} has compute capability {}.{}, and the engine needs {}.0",
                     name, compute_capability / 10, compute_capability % 10, kLeastComputeCapability / 10);
}

bool is_unexpected(const std::string& why_none) {
  return !why_none.empty() && why_none != kNoDriver && why_none != kAllHidden;
}

std::string find_gpu_fault(const std::string& uuid) {
  constexpr int kUncorrected = 1;
  constexpr int kSinceDriverLoaded = 0;
  constexpr uint64_t kHardwareSlowdowns = 0x8 | 0x40 | 0x80;  // any, for heat, and by the power brake
  try {
    const Nvml nvml;
    void* device = nullptr;
    nvml.call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device);
    uint64_t errors = 0;
    if (nvml.try_call("nvmlDeviceGetTotalEccErrors", device, kUncorrected, kSinceDriverLoaded, &errors) &&
        errors > 0)
      return fmt::format("has had {}; reset it",
                         count_of(static_cast<int64_t>(errors), "uncorrected memory error"));
    unsigned corrected_rows = 0;
    unsigned uncorrected_rows = 0;
    unsigned is_pending = 0;
    unsigned has_failed = 0;
    nvml.try_call("nvmlDeviceGetRemappedRows", device, &corrected_rows, &uncorrected_rows, &is_pending,
                  &has_failed);
    if (has_failed != 0) return "could not remap a bad row of its memory; replace it";
    if (is_pending != 0) return "has a bad row of memory to remap; reset it";
    uint64_t reasons = 0;
    if (nvml.try_call("nvmlDeviceGetCurrentClocksThrottleReasons", device, &reasons) &&
        (reasons & kHardwareSlowdowns) != 0)
      return "is being slowed down by its hardware; check its cooling and its power";
    return "";
  } catch (const Error& error) {
    return fmt::format("cannot be reached: {}", error.what());
  }
}

GpuSurvey find_gpus() {
  try {
    return survey_gpus();
  } catch (const Error& error) {
    return {.why_none = error.what()};
  }
}

}  // namespace tlcoord
