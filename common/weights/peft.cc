#include "common/weights/peft.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/text.h"
#include "common/model/lora.h"
#include "common/model/model_config.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxConfigBytes = 1 << 20;
constexpr std::string_view kKeyPrefix = "base_model.model.";
constexpr const char* kMergeAdvice =
    "merge the adapter with PEFT's merge_and_unload, and give the result as model.path";

// The keys that are read here, and those that change nothing in what a saved adapter computes. Any other key
// that is set is taken for a variant of LoRA.
constexpr std::array kPlainKeys = {"peft_type",         "r",
                                   "lora_alpha",        "use_rslora",
                                   "target_modules",    "exclude_modules",
                                   "lora_dropout",      "bias",
                                   "init_lora_weights", "task_type",
                                   "auto_mapping",      "base_model_name_or_path",
                                   "revision",          "peft_version",
                                   "inference_mode",    "fan_in_fan_out",
                                   "layers_pattern",    "megatron_core",
                                   "qalora_group_size", "eva_config",
                                   "runtime_config",    "ensure_weight_tying"};

class ConfigChecker {
 public:
  ConfigChecker(const fs::path& folder, const std::string& text)
      : path_(folder / kAdapterConfigName), json_(parse_json_object(text, path_)) {}

  const Json& operator[](const std::string& key) const { return member(json_, key); }

  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const {
    throw InputError("{}: {} is {}: {}", path_, one_line(key.substr(0, 80)),
                     json_.contains(key) ? printable(json_[key].dump().substr(0, 80)) : "missing", problem);
  }

  double number(const std::string& key, double fallback, double least, double most) const {
    if (!json_.contains(key)) return fallback;
    if (!json_[key].is_number() || json_[key] < least || json_[key] > most)
      refuse(key, fmt::format("it must be a number from {} to {}", least, most));
    return json_[key];
  }

  void require_plain_lora() const {
    const std::string only_plain = fmt::format("only plain LoRA is supported; {}", kMergeAdvice);
    const auto require_one_of = [&](const char* key, const Json& values, const std::string& problem) {
      if (std::count(values.begin(), values.end(), (*this)[key]) == 0) refuse(key, problem);
    };
    require_one_of("peft_type", Json::array({"LORA"}), only_plain);
    require_one_of("bias", {nullptr, "none"}, only_plain);
    require_one_of("task_type", {nullptr, "CAUSAL_LM"},
                   "only adapters of causal language models are supported");
    require_one_of("use_rslora", {nullptr, true, false}, "it must be true or false");
    require_one_of("init_lora_weights", {nullptr, true, false, "gaussian", "eva", "orthogonal"},
                   fmt::format("such an adapter also changes its base model's weights; {}", kMergeAdvice));
    // PEFT then also sets rank_pattern and alpha_pattern, which would hide the cause.
    if (!(*this)["target_parameters"].empty())
      refuse("target_parameters",
             fmt::format("the adapter changes experts or routers, and only attention's can be loaded; {}",
                         kMergeAdvice));
    for (const auto& [key, value] : json_.items()) {
      const bool is_set = !value.empty() && value != false;
      if (is_set && std::ranges::count(kPlainKeys, key) == 0)
        refuse(key, only_plain + ". If the key is only a note, remove it");
    }
  }

 private:
  std::string path_;
  Json json_;
};

std::string read_config(const fs::path& folder) {
  if (!path_exists(folder / kAdapterConfigName)) {
    throw InputError(
        "model.adapter: {} has no {}; give the folder of a PEFT adapter, such as a LoRA run's adapter/",
        folder.string(), kAdapterConfigName);
  }
  return read_text_file(folder / kAdapterConfigName, kMaxConfigBytes);
}

v1::Lora lora_in(const ConfigChecker& config) {
  constexpr double kPeftDefault = 8;
  config.require_plain_lora();
  const double rank = config.number("r", kPeftDefault, 1, kMaxLoraRank);
  v1::Lora lora;
  lora.set_rank(static_cast<int>(rank));
  if (lora.rank() != rank) config.refuse("r", "it must be a whole number");
  lora.set_alpha(config.number("lora_alpha", kPeftDefault, 1e-6, 1e6));
  lora.set_rslora(config["use_rslora"] == true);
  return lora;
}

fs::path weights_in(const fs::path& folder) {
  if (!path_exists(folder / kAdapterWeightsName)) {
    throw InputError("{} has no {}; download it, or convert adapter_model.bin with PEFT's save_pretrained",
                     folder.string(), kAdapterWeightsName);
  }
  return folder / kAdapterWeightsName;
}

// Its path within a layer, such as "self_attn.q_proj".
std::string module_in(const std::string& tensor_name) {
  const std::vector<std::string> words = split(tensor_name, '.');
  return join({words.begin() + 2, words.end() - 2}, ".");
}

// PEFT ignores the tensors of a module that target_modules does not list.
void require_listed(const ConfigChecker& config, const std::string& tensor_name) {
  const Json& targets = config["target_modules"];
  const std::string path = tensor_name.substr(0, tensor_name.rfind(".lora_"));
  const auto selects = [&](const Json& target) {
    return target.is_string() && (is_target_of(target, path) || is_target_of(path, target));
  };
  if (targets.is_array() && std::none_of(targets.begin(), targets.end(), selects))
    config.refuse("target_modules", fmt::format("{} also has weights for {}", kAdapterWeightsName, path));
}

std::string module_prefix(const v1::Architecture& model, const PeftBase& base) {
  return base.is_multimodal ? weight_names_of(model).multimodal_prefix : weight_names_of(model).prefix;
}

}  // namespace

PeftAdapter::PeftAdapter(const fs::path& folder, const v1::Architecture& model)
    : PeftAdapter(folder, model, read_config(folder)) {}

// The tensors say which modules are adapted, since target_modules may be a Python regular expression.
PeftAdapter::PeftAdapter(const fs::path& folder, const v1::Architecture& model,
                         const std::string& config_text)
    : lora_(lora_in({folder, config_text})), file_(weights_in(folder)) {
  const ConfigChecker config(folder, config_text);
  dropout_ = config.number("lora_dropout", 0, 0, 1);
  Entries entries;
  for (const auto& [key, tensor] : file_.tensors()) {
    const std::string in_model = key.starts_with(kKeyPrefix) ? key.substr(kKeyPrefix.size()) : key;
    if (const std::optional<std::string> name = weight_names_of(model).without_prefix(in_model))
      entries[*name] = &tensor;
  }
  v1::Lora found = lora_;
  for (const HuggingFaceTensor& possible : peft_tensors(with_adapters(model, lora_, DType::kFloat32))) {
    if (!entries.contains(possible.name)) continue;
    require_listed(config, possible.name);
    if (std::ranges::count(found.targets(), module_in(possible.name)) == 0)
      found.add_targets(module_in(possible.name));
  }
  if (found.targets().empty()) {
    throw InputError(
        "{} adapts none of the linear layers of this {} model; give the base model that it was made for",
        file_.path().string(), title_of(model));
  }
  const v1::Architecture adapted = with_adapters(model, found, DType::kFloat32);
  for (const std::string& name : adapted_module_names(adapted)) lora_.add_targets(name);
  for (const HuggingFaceTensor& wanted : peft_tensors(adapted)) take(wanted, entries);
  if (!entries.empty()) {
    throw InputError("{}: '{}' is no adapter of a linear layer of this model; check the base model, or {}",
                     file_.path().string(), one_line(entries.begin()->first), kMergeAdvice);
  }
}

void PeftAdapter::take(const HuggingFaceTensor& wanted, Entries& entries) {
  const std::string path = file_.path();
  const auto found = entries.extract(wanted.name);
  if (!found) {
    throw InputError("{} lacks '{}', and all layers must have the same adapters; check the base model, or {}",
                     path, wanted.name, kMergeAdvice);
  }
  const StoredTensor& stored = *found.mapped();
  if (!stored.is_floating())
    throw InputError("{}: '{}' is {}; weights must be F32, F16 or BF16", path, wanted.name,
                     printable(stored.dtype));
  if (stored.shape != wanted.shape()) {
    throw InputError(
        "{}: '{}' has shape {}, but r = {} on this model calls for {}; give the base model that it was made "
        "for",
        path, wanted.name, stored.shape, lora_.rank(), wanted.shape());
  }
  int64_t first = 0;
  for (const ParameterSpec& part : wanted.parts) {
    places_[part.name] = {&stored, first};
    first += part.whole().elements();
  }
}

uint64_t PeftAdapter::fingerprint() const {
  return tlcoord::fingerprint(file_.file().bytes(),
                              checksum(fmt::format("{} {}", lora_.alpha(), lora_.rslora())));
}

void PeftAdapter::read(const ParameterSpec& parameter, const Box& box, float* out) const {
  const Place& place = places_.at(parameter.name);
  for (int64_t row = box.rows.begin; row < box.rows.end; ++row, out += box.cols.size())
    place.tensor->read(place.first + row * parameter.cols + box.cols.begin, 1, box.cols.size(), out);
}

std::string peft_config(const v1::Architecture& model, const v1::Lora& lora, const PeftBase& base) {
  const auto null_if_empty = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const auto whole_alpha = static_cast<int64_t>(lora.alpha());
  Json targets = adapted_module_names(model);
  if (base.is_multimodal)  // a list would also select the modules of those names in the vision tower
    targets =
        fmt::format(R"({}.*\.({}))", module_prefix(model, base), join(adapted_module_names(model), "|"));
  const Json config = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"base_model_name_or_path", null_if_empty(base.name_or_path)},
                       {"revision", null_if_empty(base.revision)},
                       {"r", lora.rank()},
                       {"lora_alpha", whole_alpha == lora.alpha() ? Json(whole_alpha) : Json(lora.alpha())},
                       {"lora_dropout", 0.0},
                       {"target_modules", targets},
                       {"use_rslora", lora.rslora()},
                       {"fan_in_fan_out", weight_names_of(model).transposes_layer_weights},
                       {"bias", "none"},
                       {"inference_mode", true}};
  return config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

ExportedTensors peft_weights(const v1::Architecture& model, const PeftBase& base, TensorSource source) {
  return {.tensors = peft_tensors(model),
          .prefix = std::string(kKeyPrefix) + module_prefix(model, base),
          .source = std::move(source)};
}

}  // namespace tlcoord
