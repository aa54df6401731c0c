#include "common/base/gpus.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

constexpr int kLeastComputeCapability = 8;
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

Gpu describe(const Nvml& nvml, unsigned id) {
  void* device = nullptr;
  nvml.call("nvmlDeviceGetHandleByIndex_v2", id, &device);
  std::array<uint64_t, 3> total_free_used{};
  nvml.call("nvmlDeviceGetMemoryInfo", device, total_free_used.data());
  Gpu gpu{static_cast<int>(id), nvml.text("nvmlDeviceGetUUID", device),
          nvml.text("nvmlDeviceGetName", device), static_cast<int64_t>(total_free_used[0]),
          std::to_string(id)};
  int major = 0;
  int minor = 0;
  nvml.call("nvmlDeviceGetCudaComputeCapability", device, &major, &minor);
  if (major < kLeastComputeCapability)
    throw Error("the device is too old: {} has compute capability {}.{}, and {}.0 is the least", gpu.name,
                major, minor, kLeastComputeCapability);
  return gpu;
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

std::vector<Gpu> usable_gpus() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') throw Error("{}", kAllHidden);
  const Nvml nvml;
  unsigned count = 0;
  nvml.call("nvmlDeviceGetCount_v2", &count);
  std::vector<Gpu> gpus;
  std::string problem = "the device is missing: the driver finds no GPU";
  for (unsigned id = 0; id < count; ++id) {
    try {
      gpus.push_back(describe(nvml, id));
    } catch (const Error& error) {
      problem = error.what();
      gpus.push_back({static_cast<int>(id)});  // it keeps its place in CUDA_VISIBLE_DEVICES
    }
  }
  if (visible != nullptr && count > 0) {
    gpus = select(gpus, visible);
    if (gpus.empty())
      problem = fmt::format("the device is missing: CUDA_VISIBLE_DEVICES is '{}', which names none of the {}",
                            printable(visible), count_of(count, "GPU"));
  }
  std::erase_if(gpus, [](const Gpu& gpu) { return gpu.uuid.empty(); });
  if (gpus.empty()) throw Error("{}", problem);
  return gpus;
}

}  // namespace

bool is_unexpected(const std::string& why_none) {
  return !why_none.empty() && why_none != kNoDriver && why_none != kAllHidden;
}

GpuSurvey find_gpus() {
  try {
    return {.gpus = usable_gpus()};
  } catch (const Error& error) {
    return {.why_none = error.what()};
  }
}

}  // namespace tlcoord
