#include "common/spec/gpu_models.h"

#include <algorithm>
#include <array>

#include "common/base/text.h"

namespace tlcoord {
namespace {

// The first that matches counts.
constexpr std::array<GpuModel, 11> kModels = {{{"H100 PCIe", 756, 51, 80, 2000, 64},
                                               {"H100 NVL", 835, 60, 94, 3900, 64},
                                               {"H200 NVL", 835, 60, 141, 4800, 64},
                                               {"H100", 989, 67, 80, 3350, 450},
                                               {"H200", 989, 67, 141, 4800, 450},
                                               {"GH200", 989, 67, 96, 4000, 450},
                                               {"A100 40GB", 312, 19.5, 40, 1555, 300},
                                               {"A100", 312, 19.5, 80, 2039, 300},
                                               {"A10", 125, 31.2, 24, 600, 32},
                                               {"L40S", 362, 91.6, 48, 864, 32},
                                               {"L4", 121, 30.3, 24, 300, 32}}};

}  // namespace

const GpuModel* find_gpu_model(const std::string& name) {
  std::string words = " " + to_lower(name) + " ";
  std::replace(words.begin(), words.end(), '-', ' ');
  const auto is_in_name = [&](const std::string& word) {
    return words.find(" " + word + " ") != std::string::npos;
  };
  for (const GpuModel& model : kModels) {
    if (std::ranges::all_of(split(to_lower(model.name), ' '), is_in_name)) return &model;
  }
  return nullptr;
}

std::string list_gpu_models() {
  std::vector<std::string> names(kModels.size());
  std::transform(kModels.begin(), kModels.end(), names.begin(),
                 [](const GpuModel& model) { return model.name; });
  return join(names, ", ");
}

}  // namespace tlcoord
