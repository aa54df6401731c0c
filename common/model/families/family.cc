#include "common/model/families/family.h"

#include <fmt/core.h>

#include "common/base/error.h"
#include "common/base/text.h"

namespace tlcoord {

Family gemma3_family();
Family gpt2_family();
Family llama_family();
Family mistral_family();
Family mixtral_family();
Family phi3_family();
Family qwen2_family();
Family qwen3_family();
Family qwen3_moe_family();

namespace {

const Family& family_named(const std::string& model_type) {
  const auto found = std::ranges::find_if(all_families(), [&](const Family& family) {
    return std::ranges::count(family.model_types, model_type) > 0;
  });
  TL_ASSERT(found != all_families().end());
  return *found;
}

}  // namespace

const std::vector<Family>& all_families() {
  static const std::vector<Family> families = {gpt2_family(),   llama_family(),     qwen2_family(),
                                               qwen3_family(),  mistral_family(),   phi3_family(),
                                               gemma3_family(), qwen3_moe_family(), mixtral_family()};
  return families;
}

const Family& family_in(const ConfigReader& config) {
  std::vector<std::string> types;
  for (const Family& family : all_families())
    types.insert(types.end(), family.model_types.begin(), family.model_types.end());
  return family_named(config.one_of("model_type", types));
}

const Family& family_of(const v1::Architecture& model) { return family_named(model.model_type()); }

bool ignores_llama_tokenizer_class(const Json& model_config) {
  return std::ranges::any_of(all_families(), [&](const Family& family) {
    return family.ignores_llama_tokenizer_class &&
           member(model_config, "model_type") == family.model_types.front();
  });
}

void add_layer(const v1::LayerType& type, v1::Architecture& model) {
  const std::string wanted = type.SerializeAsString();
  int index = 0;
  while (index < model.layer_types_size() && model.layer_types(index).SerializeAsString() != wanted) ++index;
  if (index == model.layer_types_size()) *model.add_layer_types() = type;
  model.add_type_of_layer(index);
}

void note_dropout(const ConfigReader& config, std::vector<std::string> keys) {
  std::erase_if(keys, [&](const std::string& key) { return config.fraction(key, 0) == 0; });
  if (!keys.empty())
    config.notify(
        fmt::format("the model's config asks for dropout ({}); training uses none", join(keys, ", ")));
}

void unset_missing_special_tokens(Json& config) {
  for (const char* key : {"bos_token_id", "eos_token_id"}) config.emplace(key, nullptr);
}

}  // namespace tlcoord
