#include "common/model/families/weight_names.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/model/families/family.h"
#include "common/model/model_spec.h"

namespace tlcoord {
namespace {

// `layer` is the start of the layer's names.
std::optional<HuggingFaceTensor::Stacked> stacked_form(const v1::Architecture& model,
                                                       const std::string& layer, const std::string& logical,
                                                       const ParameterSpec& parameter) {
  const int64_t rows = parameter.rows;
  const int64_t cols = parameter.cols;
  if (logical == "router") return {{layer + "mlp.gate.weight", {rows, cols}}};
  if (!parameter.expert) return std::nullopt;
  const int64_t count = model.experts().count();
  if (logical == "experts.down")
    return {{layer + "mlp.experts.down_proj", {count, rows, cols}, *parameter.expert * rows * cols}};
  const int64_t index = 2 * *parameter.expert + (logical == "experts.up" ? 1 : 0);
  return {{layer + "mlp.experts.gate_up_proj", {count, 2 * rows, cols}, index * rows * cols}};
}

// Groups the adapters' parameters, or else all others, into the tensors that files hold.
std::vector<HuggingFaceTensor> stored_tensors(const v1::Architecture& model, bool of_adapters) {
  const WeightNames& names = weight_names_of(model);
  std::vector<HuggingFaceTensor> tensors;
  std::map<std::string, size_t> index_by_name;
  for (const ParameterSpec& parameter : ModelSpec(model).parameters()) {
    if (parameter.is_adapter != of_adapters) continue;
    // "MODULE.weight", "layers.N.MODULE.weight" or "layers.N.experts.J.MODULE.weight"
    const std::vector<std::string> words = split(parameter.name, '.');
    const std::string logical = (parameter.expert ? "experts." : "") + words[words.size() - 2];
    const bool is_in_layer = words.size() > 2;
    const WeightNames::Module& module = names.module_of(logical);
    const std::string layer = is_in_layer ? fmt::format("{}.{}.", names.layers, words[1]) : "";
    const std::string name = fmt::format(
        "{}{}.{}{}", layer, fmt::format(fmt::runtime(module.stored), parameter.expert.value_or(0)),
        words.back(), of_adapters ? ".weight" : "");
    const bool is_shared = words.back() == "lora_A";  // by all of the module's outputs
    const auto [entry, is_new] = index_by_name.emplace(name, tensors.size());
    if (is_new) {
      tensors.push_back({.name = name,
                         .has_prefix = logical != "head",
                         .is_transposed = names.transposes_layer_weights && is_in_layer &&
                                          parameter.is_matrix && !of_adapters,
                         .parts = ParameterSpecs(is_shared ? 1 : module.logical.size()),
                         .stacked = stacked_form(model, layer, logical, parameter)});
    }
    const auto place = is_shared ? 0 : std::ranges::find(module.logical, logical) - module.logical.begin();
    tensors[entry->second].parts[place] = parameter;
  }
  return tensors;
}

}  // namespace

const WeightNames::Module& WeightNames::module_of(const std::string& logical) const {
  const auto module = std::ranges::find_if(
      modules, [&](const Module& each) { return std::ranges::count(each.logical, logical) > 0; });
  TL_ASSERT(module != modules.end());
  return *module;
}

std::optional<std::string> WeightNames::without_prefix(std::string name) const {
  const auto starts_name = [&](const std::string& start) { return name.starts_with(start); };
  if (const auto other = std::ranges::find_if(other_prefixes, starts_name); other != other_prefixes.end()) {
    name.erase(0, other->size());
  } else if (starts_name(prefix)) {
    name.erase(0, prefix.size());
  }
  if (std::ranges::any_of(ignored_prefixes, starts_name)) return std::nullopt;
  return name;
}

std::vector<int64_t> HuggingFaceTensor::shape() const {
  const ParameterSpec& first = parts.front();
  int64_t outputs = 0;
  for (const ParameterSpec& part : parts) outputs += part.is_matrix ? part.rows : part.cols;
  if (!first.is_matrix) return {outputs};
  if (is_transposed) return {first.cols, outputs};
  return {outputs, first.cols};
}

const WeightNames& weight_names_of(const v1::Architecture& model) { return family_of(model).names; }

std::vector<HuggingFaceTensor> hugging_face_tensors(const v1::Architecture& model) {
  return stored_tensors(model, false);
}

std::vector<HuggingFaceTensor> peft_tensors(const v1::Architecture& model) {
  return stored_tensors(model, true);
}

}  // namespace tlcoord
