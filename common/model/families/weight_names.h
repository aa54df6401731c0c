#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/model/parameter_spec.h"
#include "proto/forward.h"

namespace tlcoord {

// What a family's safetensors files call our logical tensors.
struct WeightNames {
  struct Module {
    std::string stored;  // an expert's has {} for its number
    std::vector<std::string>
        logical;  // several where the file concatenates their outputs, in the file's order
  };

  std::string prefix;                           // of every name but the head's. A base model's files lack it
  std::string layers;                           // comes before a layer's number
  std::vector<Module> modules;                  // the first that has a logical name counts
  bool transposes_layer_weights = false;        // they are [in, out]
  std::vector<std::string> other_prefixes{};    // read as `prefix` is
  std::vector<std::string> ignored_prefixes{};  // of tensors that are no part of the language model
  std::string multimodal_prefix{};  // what PEFT has in place of `prefix` where the model has a vision tower

  const Module& module_of(const std::string& logical) const;
  // The name without the family's prefix. Nothing for a tensor that is no part of the language model.
  std::optional<std::string> without_prefix(std::string name) const;
};

// One tensor of a Hugging Face folder.
struct HuggingFaceTensor {
  std::string name;  // without the prefix
  bool has_prefix = true;
  bool is_transposed = false;
  ParameterSpecs parts;  // concatenated along their outputs

  // In memory, Transformers 5 stacks a layer's experts into two tensors, and it can save that form too.
  struct Stacked {
    std::string name;
    std::vector<int64_t> shape;
    int64_t first = 0;  // the element at which this tensor begins
  };
  std::optional<Stacked> stacked{};  // only for experts and routers

  std::vector<int64_t> shape() const;
};

const WeightNames& weight_names_of(const v1::Architecture& model);

// In the order of the forward pass, without any adapters.
std::vector<HuggingFaceTensor> hugging_face_tensors(const v1::Architecture& model);
// The As and Bs of the model's adapters, as in "layers.0.self_attn.q_proj.lora_A.weight".
std::vector<HuggingFaceTensor> peft_tensors(const v1::Architecture& model);

}  // namespace tlcoord
