#include "common/model/model_config.h"

#include "common/base/text.h"
#include "common/model/families/family.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxConfigBytes = 256 << 10;
constexpr size_t kMostValueCharacters = 80;

v1::Architecture read_architecture(const ConfigReader& config) {
  const Family& family = family_in(config);
  if (config.flag("add_cross_attention", false))
    config.refuse("add_cross_attention", "only plain decoders are supported");
  for (const char* key : {"pruned_heads", "quantization_config"}) {
    if (!member(config.json(), key).empty()) config.refuse(key, "this release does not support it");
  }
  v1::Architecture model;
  model.set_model_type(family.model_types.front());
  family.read_config(config, model);
  TL_ASSERT(model.type_of_layer_size() == model.layers());
  return model;
}

DType dtype_named(const Json& name) {
  if (name == torch_name_of(DType::kBFloat16)) return DType::kBFloat16;
  return name == torch_name_of(DType::kFloat16) ? DType::kFloat16 : DType::kFloat32;
}

// Transformers 4 calls it torch_dtype.
DType dtype_in(const Json& config) {
  return dtype_named(member(config, member(config, "dtype").is_null() ? "torch_dtype" : "dtype"));
}

std::string text_with_dtype(Json config, DType dtype) {
  config["dtype"] = config["torch_dtype"] = torch_name_of(dtype);
  return config.dump(2) + "\n";
}

}  // namespace

ModelConfig parse_model_config(const v1::ModelSource& model) {
  const ConfigReader config(model);
  v1::Architecture architecture = read_architecture(config);
  return {std::move(architecture), family_in(config).max_positions_key, config.record().notices};
}

void refuse_adapter_as_model(const fs::path& folder) {
  if (!is_visible(folder / kAdapterConfigName)) return;
  throw JobError(
      "model.path",
      "{} holds a PEFT adapter ({}); give a folder with only the adapter as model.adapter, and its base "
      "model as model.name or model.path",
      folder.string(), kAdapterConfigName);
}

std::string read_model_config(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) {
    throw JobError("model.path",
                   "model.path: {} is not a folder; give a downloaded Hugging Face folder, with config.json "
                   "and model.safetensors, or give a model's id on the Hub as model.name",
                   folder.string());
  }
  if (!is_visible(folder / "config.json")) refuse_adapter_as_model(folder);
  try {
    std::string text = read_text_file(folder / "config.json", kMaxConfigBytes);
    if (text.empty()) throw InputError("{} is empty", (folder / "config.json").string());
    return text;
  } catch (const InputError& error) {
    throw JobError("model.path", "model.path: {}", error.what());
  }
}

std::vector<int32_t> stated_end_tokens(const v1::ModelSource& model) {
  Json stated;
  fs::path source = fs::path(model.path()) / "generation_config.json";
  if (!model.path().empty() && path_exists(source))
    stated =
        member(parse_json_object(read_text_file(source, kMaxConfigBytes), source.string()), "eos_token_id");
  if (stated.is_null()) {
    stated = member(ConfigReader(model).json(), "eos_token_id");
    source.replace_filename("config.json");
  }
  std::vector<int32_t> tokens;
  for (const Json& token : stated) {  // one value counts as a list of one
    if (!token.is_number_unsigned() || token > INT32_MAX)
      throw InputError("{}: eos_token_id must be a token's id, or a list of them", source.string());
    tokens.push_back(token);
  }
  return tokens;
}

std::vector<std::string> model_config_keys(const v1::ModelSource& model) {
  const ConfigReader stated(model);
  const std::string& model_type = family_in(stated).model_types.front();
  if (stated.is_set("model_type") && stated.json()["model_type"] != model_type)
    stated.refuse(
        "model_type",
        fmt::format("only a folder may have that type; give the language model's keys, with the type {}",
                    model_type));
  // A config of nothing but defaults, so that a misspelt key is reported before any error that follows from
  // it.
  v1::ModelSource defaults;
  defaults.set_config_json(Json{{"model_type", model_type}}.dump());
  const ConfigReader config(defaults);
  read_architecture(config);
  // These do not change the arithmetic, and pass on to the export.
  config.ignore({"pruned_heads", "architectures", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache",
                 "dtype", "torch_dtype", "transformers_version", "id2label", "label2id", "_name_or_path",
                 "_num_labels"});
  std::vector<std::string> keys = {"model_type"};
  for (const std::string& key : config.record().keys) {
    if (key != "model_type") keys.push_back(key);
  }
  return keys;
}

std::string exported_model_config(const v1::ModelSource& model, DType dtype) {
  const ConfigReader source(model);
  const Family& family = family_in(source);
  Json config = source.json();
  family.complete_export(read_architecture(source), !model.path().empty(), config);
  config["model_type"] = family.model_types.front();
  config["architectures"] = {family.transformers_class};
  return text_with_dtype(std::move(config), dtype);
}

const char* torch_name_of(DType dtype) {
  if (dtype == DType::kBFloat16) return "bfloat16";
  return dtype == DType::kFloat16 ? "float16" : "float32";
}

DType stored_dtype_of(const v1::ModelSource& model) {
  if (!model.stored_dtype().empty()) return dtype_named(model.stored_dtype());
  const bool is_random = model.path().empty() && model.name().empty();
  return is_random ? DType::kFloat32 : dtype_in(ConfigReader(model).json());
}

DType dtype_in_config(const std::string& config_json) {
  return dtype_in(parse_json_object(config_json, "config.json"));
}

std::string with_dtype_in_config(const std::string& config_json, DType dtype) {
  try {
    const Json config = parse_json_object(config_json, "config.json");
    return dtype_in(config) == dtype ? config_json : text_with_dtype(config, dtype);
  } catch (const InputError&) {
    return config_json;
  }
}

bool is_multimodal(const v1::ModelSource& model) {
  const ConfigReader config(model);
  const Family& family = family_in(config);
  return !family.names.multimodal_prefix.empty() &&
         member(config.json(), "model_type") != family.model_types.front();
}

std::vector<std::string> architecture_differences(const v1::ModelSource& saved,
                                                  const v1::ModelSource& given) {
  const std::array configs = {ConfigReader(saved), ConfigReader(given)};
  std::array models = {read_architecture(configs[0]), read_architecture(configs[1])};
  if (models[0].model_type() != models[1].model_type())
    return {fmt::format("model_type {}, not {}", models[0].model_type(), models[1].model_type())};
  // The padding token and the auxiliary loss have no weights of their own, so a run may go on with others.
  for (v1::Architecture& model : models) {
    model.clear_padding_token();
    if (model.has_experts()) model.mutable_experts()->clear_aux_loss_coefficient();
  }
  if (models[0].SerializeAsString() == models[1].SerializeAsString()) return {};

  std::map<std::string, std::array<std::string, 2>> values;
  for (size_t side = 0; side < configs.size(); ++side) {
    for (const auto& [key, value] : configs[side].record().settings)
      values.try_emplace(key, std::array<std::string, 2>{"unset", "unset"}).first->second[side] = value;
  }
  std::vector<std::string> differences;
  for (const auto& [key, value] : values) {
    if (value[0] == value[1] || key == "model_type") continue;
    differences.push_back(fmt::format("{} {}, not {}", key, value[0].substr(0, kMostValueCharacters),
                                      value[1].substr(0, kMostValueCharacters)));
  }
  if (differences.empty()) differences.emplace_back("another config.json");
  return differences;
}

std::string title_of(const v1::Architecture& model) { return family_of(model).title; }

}  // namespace tlcoord
