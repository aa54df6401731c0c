#include "common/spec/gpu_models.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

#include "common/base/text.h"
#include "common/base/units.h"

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

// The gigabytes in a word such as "40g" or "40gb", or in the "40" of "A100 40"; else 0.
int64_t memory_in(const std::string& word) {
  const size_t unit = std::min(word.find('g'), word.size());
  if (word.substr(unit) != "g" && word.substr(unit) != "gb" && word.substr(unit) != "gib" && word != "40")
    return 0;
  return parse_integer(word.substr(0, unit)).value_or(0);
}

}  // namespace

const GpuModel* find_gpu_model(const std::string& name) {
  std::string text = to_lower(name);
  std::replace(text.begin(), text.end(), '-', ' ');
  if (const size_t rtx = text.find("rtx"); rtx != std::string::npos) text.insert(rtx + 3, " ");  // RTX4090
  std::set<std::string> words = {"rtx"};  // so that a bare "4090" matches too
  int64_t memory_gb = 0;
  for (const std::string& word : split(text, ' ')) {
    memory_gb = std::max(memory_gb, memory_in(word));
    words.insert(memory_in(word) > 0 ? fmt::format("{}gb", memory_in(word)) : word);
  }
  // These have less memory than the card whose name they share.
  if (words.contains("laptop") || words.contains("mig")) return nullptr;
  for (const GpuModel& model : kModels) {
    if (std::ranges::all_of(split(to_lower(model.name), ' '),
                            [&](const std::string& word) { return words.contains(word); }))
      return memory_gb == 0 || memory_gb >= model.memory_gb ? &model : nullptr;
  }
  return nullptr;
}

const GpuModel& assumed_gpu_model(const std::string& name) {
  const GpuModel* model = find_gpu_model(name);
  return model != nullptr ? *model : *find_gpu_model("H100");
}

std::string list_gpu_models() {
  std::vector<std::string> names(kModels.size());
  std::transform(kModels.begin(), kModels.end(), names.begin(),
                 [](const GpuModel& model) { return model.name; });
  return join(names, ", ");
}

}  // namespace tlcoord
