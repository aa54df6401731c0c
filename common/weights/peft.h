#pragma once

#include <map>
#include <string>

#include "common/weights/safetensors.h"
#include "common/weights/weight_files.h"
#include "proto/forward.h"
#include "proto/job/lora.proto.h"

// PEFT's folder for a LoRA adapter.
namespace tlcoord {

inline constexpr const char* kAdapterWeightsName = "adapter_model.safetensors";

class PeftAdapter {
 public:
  // Refuses an adapter that is more than plain LoRA on the same modules of every layer, or is not of `model`.
  PeftAdapter(const fs::path& folder, const v1::Architecture& model);

  const v1::Lora& lora() const { return lora_; }
  double dropout() const { return dropout_; }
  uint64_t fingerprint() const;
  void read(const ParameterSpec& parameter, const Box& box, float* out) const;

 private:
  // Where a logical tensor begins within a stored one.
  struct Place {
    const StoredTensor* tensor;
    int64_t first;
  };
  using Entries = std::map<std::string, const StoredTensor*>;  // by name, without prefixes

  PeftAdapter(const fs::path& folder, const v1::Architecture& model, const std::string& config_text);
  // Checks the tensor, and moves it from `entries` to `places_`.
  void take(const HuggingFaceTensor& wanted, Entries& entries);

  v1::Lora lora_;
  double dropout_ = 0;
  SafetensorsFile file_;
  std::map<std::string, Place> places_;  // by logical name
};

// The model that an adapter is written for.
struct PeftBase {
  std::string name_or_path;
  std::string revision;  // of a name on the Hub
  bool is_multimodal = false;
};

// `model` has the adapters that `lora` describes.
std::string peft_config(const v1::Architecture& model, const v1::Lora& lora, const PeftBase& base);
ExportedTensors peft_weights(const v1::Architecture& model, const PeftBase& base, TensorSource source);

}  // namespace tlcoord
