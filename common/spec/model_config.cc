#include "common/spec/model_config.h"

#include <map>

#include "common/base/json.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxConfigBytes = 256 << 10;
constexpr int kMaxLayers = 1024;
constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxRows = 1 << 24;

// Transformers takes these as other names for GPT-2's keys.
const std::map<std::string, std::string>& aliases() {
  static const std::map<std::string, std::string> names = {{"n_embd", "hidden_size"},
                                                           {"n_layer", "num_hidden_layers"},
                                                           {"n_head", "num_attention_heads"},
                                                           {"n_positions", "max_position_embeddings"}};
  return names;
}

class ConfigReader {
 public:
  explicit ConfigReader(const v1::ModelSource& model)
      : file_(model.path().empty() ? "" : (fs::path(model.path()) / "config.json").string()) {
    try {
      json_ = parse_json_object(model.config_json(), file_.empty() ? "model.config" : file_);
    } catch (const InputError& error) {
      throw JobError("model", "{}", error.what());
    }
    for (const auto& [name, alias] : aliases()) {
      if (!json_.contains(alias)) continue;
      if (json_.value(name, json_[alias]) != json_[alias])
        refuse(alias, fmt::format("it contradicts {}; keep one", name));
      json_[name] = json_[alias];
    }
  }

  const Json& json() const { return json_; }

  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const {
    const std::string value = json_.contains(key) ? json_[key].dump().substr(0, 80) : "unset";
    if (file_.empty())
      throw JobError("model.config." + key, "model.config.{} is {}: {}", key, printable(value), problem);
    throw JobError("model.path", "{}: {} is {}: {}", file_, key, printable(value), problem);
  }

  int count(const std::string& key, int fallback, int most) const {
    const Json& value = member(json_, key);
    if (value.is_null()) return fallback;
    if (!value.is_number_integer() || value < 1 || value > most) {
      refuse(key, fmt::format("it must be a whole number from 1 to {}", most));
    }
    return value;
  }

  double fraction(const std::string& key, double fallback) const {
    const Json& value = member(json_, key);
    if (value.is_null()) return fallback;
    if (!value.is_number() || value < 0 || value > 1) refuse(key, "it must be a number from 0 to 1");
    return value;
  }

  bool flag(const std::string& key, bool fallback) const {
    const Json& value = member(json_, key);
    if (value.is_null()) return fallback;
    if (!value.is_boolean()) refuse(key, "it must be true or false");
    return value;
  }

  void require_one_of(const std::string& key, const std::vector<std::string>& supported) const {
    const Json& value = member(json_, key);
    if (value.is_null() || std::count(supported.begin(), supported.end(), value) > 0) return;
    refuse(key, fmt::format("this release supports only {}", join(supported, ", ")));
  }

 private:
  std::string file_;
  Json json_;
};

void refuse_other_arithmetic(const ConfigReader& config) {
  config.require_one_of("model_type", {"gpt2"});
  config.require_one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  if (config.flag("add_cross_attention", false))
    config.refuse("add_cross_attention", "only plain decoders are supported");
  for (const char* key : {"pruned_heads", "quantization_config"}) {
    if (!member(config.json(), key).empty()) config.refuse(key, "this release does not support it");
  }
}

std::vector<std::pair<const char*, Json>> settings(const v1::Architecture& model) {
  return {{"vocab_size", model.vocabulary()},
          {"n_positions", model.positions()},
          {"n_embd", model.width()},
          {"n_layer", model.layers()},
          {"n_head", model.heads()},
          {"n_inner", model.mlp_width()},
          {"layer_norm_epsilon", model.norm_epsilon()},
          {"tie_word_embeddings", model.tied_embeddings()},
          {"scale_attn_weights", model.scale_attention()},
          {"scale_attn_by_inverse_layer_idx", model.scale_attention_by_layer()},
          {"initializer_range", model.initializer_range()}};
}

}  // namespace

ModelConfig parse_model_config(const v1::ModelSource& model) {
  const ConfigReader config(model);
  refuse_other_arithmetic(config);

  ModelConfig result;
  v1::Architecture& architecture = result.architecture;
  architecture.set_vocabulary(config.count("vocab_size", 50257, kMaxRows));
  architecture.set_positions(config.count("n_positions", 1024, kMaxRows));
  architecture.set_width(config.count("n_embd", 768, kMaxWidth / 4));
  architecture.set_layers(config.count("n_layer", 12, kMaxLayers));
  architecture.set_heads(config.count("n_head", 12, kMaxWidth));
  architecture.set_mlp_width(config.count("n_inner", 4 * architecture.width(), kMaxWidth));
  architecture.set_norm_epsilon(config.fraction("layer_norm_epsilon", 1e-5));
  architecture.set_tied_embeddings(config.flag("tie_word_embeddings", true));
  architecture.set_scale_attention(config.flag("scale_attn_weights", true));
  architecture.set_scale_attention_by_layer(config.flag("scale_attn_by_inverse_layer_idx", false));
  architecture.set_initializer_range(config.fraction("initializer_range", 0.02));
  if (architecture.width() % architecture.heads() != 0) {
    config.refuse("n_head", fmt::format("{} heads do not divide n_embd, {}", architecture.heads(),
                                        architecture.width()));
  }

  std::vector<std::string> dropouts;
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (config.fraction(key, 0) > 0) dropouts.emplace_back(key);
  }
  if (!dropouts.empty()) {
    result.notices.push_back(
        fmt::format("the model's config asks for dropout ({}); training uses none", join(dropouts, ", ")));
  }
  return result;
}

std::string read_model_config(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) {
    throw JobError("model.path",
                   "model.path: {} is not a folder; give a downloaded Hugging Face folder, with config.json "
                   "and model.safetensors",
                   folder.string());
  }
  try {
    std::string text = read_text_file(folder / "config.json", kMaxConfigBytes);
    if (text.empty()) throw InputError("{} is empty", (folder / "config.json").string());
    return text;
  } catch (const InputError& error) {
    throw JobError("model.path", "model.path: {}", error.what());
  }
}

const std::vector<std::string>& model_config_keys() {
  static const std::vector<std::string> keys = [] {
    std::vector<std::string> all = {
        "model_type", "activation_function", "add_cross_attention", "pruned_heads", "attn_pdrop",
        "embd_pdrop", "resid_pdrop",
        // These do not touch the arithmetic, and pass on to the export.
        "architectures", "bos_token_id", "eos_token_id", "pad_token_id", "n_ctx", "use_cache", "dtype",
        "torch_dtype", "reorder_and_upcast_attn", "transformers_version", "task_specific_params",
        "summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type",
        "summary_use_proj", "id2label", "label2id", "_name_or_path", "_num_labels"};
    for (const auto& [name, value] : settings({})) all.emplace_back(name);
    for (const auto& [name, alias] : aliases()) all.push_back(alias);
    return all;
  }();
  return keys;
}

std::string exported_model_config(const v1::ModelSource& model) {
  Json config = ConfigReader(model).json();
  const v1::Architecture architecture = parse_model_config(model).architecture;
  for (const auto& [name, value] : settings(architecture)) config[name] = value;
  config["model_type"] = "gpt2";
  config["architectures"] = {"GPT2LMHeadModel"};
  config["dtype"] = config["torch_dtype"] = "float32";
  // Where these are unset, Transformers assumes dropout and GPT-2's own end token.
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) config.emplace(key, 0.0);
  if (architecture.vocabulary() < 50257) {
    for (const char* key : {"bos_token_id", "eos_token_id"}) config.emplace(key, nullptr);
  }
  return config.dump(2) + "\n";
}

std::vector<std::string> architecture_differences(const v1::Architecture& saved,
                                                  const v1::Architecture& given) {
  const auto before = settings(saved);
  const auto after = settings(given);
  std::vector<std::string> differences;
  for (size_t i = 0; i < before.size(); ++i) {
    if (before[i].second == after[i].second) continue;
    differences.push_back(
        fmt::format("{} {}, not {}", before[i].first, before[i].second.dump(), after[i].second.dump()));
  }
  return differences;
}

}  // namespace tlcoord
