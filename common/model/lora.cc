#include "common/model/lora.h"

#include <algorithm>
#include <cmath>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/model/families/weight_names.h"
#include "proto/job/lora.proto.h"

namespace tlcoord {
namespace {

using Module = WeightNames::Module;

// Of one layer. A mixture of experts has adapters only on attention.
std::vector<Module> linear_modules(const v1::Architecture& model) {
  std::vector<Module> modules;
  for (const std::string logical : {"query", "key", "value", "attention_out", "gate", "up", "down"}) {
    if (logical == "gate" && model.activation() == v1::Architecture::GELU) continue;
    if (model.has_experts() && (logical == "gate" || logical == "up" || logical == "down")) continue;
    const Module& module = weight_names_of(model).module_of(logical);
    if (modules.empty() || modules.back().stored != module.stored) modules.push_back(module);
  }
  return modules;
}

std::string short_name(const Module& module) { return split(module.stored, '.').back(); }

bool means_all(const std::string& target) { return target == "all" || target == "all-linear"; }

void require_known(const std::string& target, const std::vector<Module>& modules) {
  std::vector<std::string> names;
  for (const Module& module : modules) {
    if (means_all(target) || is_target_of(target, module.stored)) return;
    if (std::ranges::count(names, short_name(module)) == 0) names.push_back(short_name(module));
  }
  const std::string nearest = nearest_word(target, names);
  throw JobError("lora.targets",
                 "lora.targets has '{}', but LoRA can adapt only these modules of this model: {}{}",
                 one_line(target.substr(0, 80)), join(names, ", "),
                 nearest.empty() ? "" : "; did you mean " + nearest + "?");
}

bool is_adapted(const v1::Architecture& model, const Module& module) {
  return std::ranges::any_of(model.adapters().targets(), [&](const v1::Adapters::Target& target) {
    return target.outputs(0) == module.logical.front();
  });
}

}  // namespace

bool is_target_of(const std::string& target, const std::string& module_path) {
  return module_path == target || module_path.ends_with("." + target);
}

v1::Architecture with_adapters(v1::Architecture model, const v1::Lora& lora, DType base_dtype) {
  const std::vector<Module> modules = linear_modules(model);
  for (const std::string& target : lora.targets()) require_known(target, modules);
  model.clear_adapters();
  v1::Adapters& adapters = *model.mutable_adapters();
  adapters.set_rank(lora.rank());
  adapters.set_scale(lora.alpha() / (lora.rslora() ? std::sqrt(lora.rank()) : lora.rank()));
  if (base_dtype == DType::kBFloat16) adapters.set_base_dtype(v1::Adapters::BF16);
  if (base_dtype == DType::kFloat16) adapters.set_base_dtype(v1::Adapters::FP16);
  for (const Module& module : modules) {
    const auto selects = [&](const std::string& target) {
      return means_all(target) || is_target_of(target, module.stored);
    };
    if (lora.targets().empty() || std::ranges::any_of(lora.targets(), selects))
      adapters.add_targets()->mutable_outputs()->Add(module.logical.begin(), module.logical.end());
  }
  return model;
}

std::vector<std::string> adapted_module_names(const v1::Architecture& model) {
  const std::vector<Module> modules = linear_modules(model);
  std::vector<std::string> names;
  for (const Module& module : modules) {
    if (!is_adapted(model, module)) continue;
    // GPT-2 has both attn.c_proj and mlp.c_proj.
    const bool is_ambiguous = std::ranges::any_of(modules, [&](const Module& other) {
      return short_name(other) == short_name(module) && !is_adapted(model, other);
    });
    const std::string name = is_ambiguous ? module.stored : short_name(module);
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

}  // namespace tlcoord
