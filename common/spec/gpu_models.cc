#include "common/spec/gpu_models.h"

#include <algorithm>
#include <array>

#include "common/base/error.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

// The first that matches counts.
constexpr auto kModels = std::to_array<GpuModel>({
    {"B200", 100, 2250, 75, 180, 7700, 900},
    {"H100 PCIe", 90, 756, 51, 80, 2000, 64},
    {"H100 NVL", 90, 835, 60, 94, 3900, 64},
    {"H200 NVL", 90, 835, 60, 141, 4800, 64},
    {"H100", 90, 989, 67, 80, 3350, 450},
    {"H200", 90, 989, 67, 141, 4800, 450},
    {"GH200", 90, 989, 67, 96, 4000, 450},
    {"A100 40GB", 80, 312, 19.5, 40, 1555, 300},
    {"A100", 80, 312, 19.5, 80, 2039, 300},
    {"A10", 86, 125, 31.2, 24, 600, 32},
    {"L40S", 89, 362, 91.6, 48, 864, 32},
    {"L4", 89, 121, 30.3, 24, 300, 32},
    {"RTX 5090", 120, 209.5, 104.8, 32, 1792, 64},
    {"RTX 4090", 89, 165.2, 82.6, 24, 1008, 32},
    {"RTX 3090", 86, 71, 35.6, 24, 936, 32},
});

}  // namespace

const GpuModel* find_gpu_model(const std::string& name) {
  std::string words = " " + to_lower(name) + " ";
  std::replace(words.begin(), words.end(), '-', ' ');
  if (const size_t rtx = words.find(" rtx"); rtx != std::string::npos) words.insert(rtx + 4, " ");  // RTX4090
  const auto is_in_name = [&](const std::string& word) {
    return words.find(" " + word + " ") != std::string::npos;
  };
  for (const GpuModel& model : kModels) {
    if (std::ranges::all_of(split(to_lower(model.name), ' '), is_in_name)) return &model;
  }
  return nullptr;
}

const GpuModel& assumed_gpu_model(const std::string& name) {
  const GpuModel* model = find_gpu_model(name.empty() ? "H100" : name);
  TL_ASSERT(model != nullptr);
  return *model;
}

std::string list_gpu_models() {
  std::vector<std::string> names(kModels.size());
  std::transform(kModels.begin(), kModels.end(), names.begin(),
                 [](const GpuModel& model) { return model.name; });
  return join(names, ", ");
}

}  // namespace tlcoord
