#pragma once

#include "common/weights/manifest.h"
#include "common/weights/peft.h"

// What a LoRA run records among its settings, in each checkpoint and in its output folder.
namespace tlcoord {

// Of the adapter that the run started from. The value is a fingerprint.
inline constexpr const char* kInitialAdapterKey = "lora.initial_adapter";
// Where the run read its frozen weights. Empty for random ones, and NAME@COMMIT for a model on the Hub.
inline constexpr const char* kBaseFolderKey = "lora.base_folder";

bool is_lora_run(const RunSettings& settings);
bool is_lora_setting(const std::string& key);

// `model` has the adapters that `lora` describes.
void record_lora(const v1::Architecture& model, const v1::Lora& lora, const PeftBase& base,
                 RunSettings& settings);
v1::Lora recorded_lora(const RunSettings& settings);
PeftBase recorded_base(const RunSettings& settings);

// Why a run with `given` cannot continue one with `saved`, each as "lora.rank 16, not 8".
std::vector<std::string> lora_differences(const RunSettings& saved, const RunSettings& given);

}  // namespace tlcoord
