#include "common/weights/lora_run.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/model/lora.h"

namespace tlcoord {
namespace {

std::string value_of(const RunSettings& settings, const std::string& key) {
  return settings.contains(key) ? settings.at(key) : "";
}

}  // namespace

bool is_lora_run(const RunSettings& settings) { return settings.contains("lora.rank"); }

bool is_lora_setting(const std::string& key) { return key.starts_with("lora."); }

void record_lora(const v1::Architecture& model, const v1::Lora& lora, const PeftBase& base,
                 RunSettings& settings) {
  settings["lora.rank"] = std::to_string(lora.rank());
  settings["lora.alpha"] = fmt::format("{}", lora.alpha());
  settings["lora.rslora"] = fmt::format("{}", lora.rslora());
  settings["lora.targets"] = join(adapted_module_names(model), ",");
  settings["lora.base"] = base.name_or_path;
  settings["lora.base_revision"] = base.revision;
  settings["lora.base_is_multimodal"] = fmt::format("{}", base.is_multimodal);
}

v1::Lora recorded_lora(const RunSettings& settings) {
  v1::Lora lora;
  const int64_t rank = parse_integer(value_of(settings, "lora.rank")).value_or(0);
  if (rank < 1 || rank > kMaxLoraRank) throw DamagedCheckpoint("the recorded lora.rank is out of range");
  lora.set_rank(static_cast<int>(rank));
  lora.set_alpha(parse_number(value_of(settings, "lora.alpha")).value_or(0));
  lora.set_rslora(value_of(settings, "lora.rslora") == "true");
  for (const std::string& target : split(value_of(settings, "lora.targets"), ',')) lora.add_targets(target);
  return lora;
}

PeftBase recorded_base(const RunSettings& settings) {
  return {value_of(settings, "lora.base"), value_of(settings, "lora.base_revision"),
          value_of(settings, "lora.base_is_multimodal") == "true"};
}

std::vector<std::string> lora_differences(const RunSettings& saved, const RunSettings& given) {
  if (is_lora_run(saved) != is_lora_run(given))
    return {fmt::format("lora {}, not {}", is_lora_run(saved), is_lora_run(given))};
  std::vector<std::string> differences;
  for (const char* key : {"lora.rank", "lora.alpha", "lora.rslora", "lora.targets"}) {
    if (value_of(saved, key) != value_of(given, key))
      differences.push_back(fmt::format("{} {}, not {}", key, value_of(saved, key), value_of(given, key)));
  }
  if (value_of(saved, kInitialAdapterKey) != value_of(given, kInitialAdapterKey))
    differences.emplace_back(saved.contains(kInitialAdapterKey) ? "another model.adapter"
                                                                : "no model.adapter");
  return differences;
}

}  // namespace tlcoord
