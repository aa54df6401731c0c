#include "common/spec/model_keys.h"

#include <algorithm>
#include <cctype>
#include <string_view>

#include "common/base/json.h"
#include "common/base/plain_characters.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/model/lora.h"
#include "common/model/model_config.h"
#include "common/spec/job_model.h"
#include "common/spec/job_schema.h"
#include "proto/job.proto.h"
#include "proto/job/export.proto.h"
#include "proto/job/lora.proto.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

using Kind = YamlNode::Kind;

// config.json has no schema here, so a scalar is whatever it looks like.
Json to_json(const YamlNode& node) {
  if (node.kind == Kind::kNull) return nullptr;
  if (node.kind == Kind::kScalar) {
    if (to_lower(node.text) == "true" || to_lower(node.text) == "false") return to_lower(node.text) == "true";
    if (const auto integer = parse_integer(node.text); integer && !node.text.ends_with(".0")) return *integer;
    if (const auto number = parse_number(node.text)) return *number;
    return node.text;
  }
  Json json = node.kind == Kind::kList ? Json::array() : Json::object();
  for (const YamlNode& child : node.children) {
    (node.kind == Kind::kList ? json.emplace_back() : json[child.key]) = to_json(child);
  }
  return json;
}

void refuse_two_sources(const Section& section) {
  std::vector<std::string> given;
  for (const char* key : {"name", "path", "config"}) {
    if (section[key]) given.emplace_back(key);
  }
  if (given.size() < 2) return;
  throw JobError("model", "model has both {} and {}; keep one{}", given[0], given[1],
                 section["config"]
                     ? ". To change a pretrained model's settings, edit the config.json in its folder"
                     : "");
}

// As a part of an id or of a branch's name. These become parts of URLs and of paths in the cache.
bool is_plain_word(const std::string& word) {
  constexpr size_t kMaxBytes = 96;
  return !word.empty() && word.size() <= kMaxBytes && word[0] != '.' && is_alphanumeric_or(word, "_-.+");
}

// The id in the address of a model's page, or "".
std::string id_in_address(const std::string& text) {
  const std::vector<std::string> parts = split(text, '/');
  const auto host = std::ranges::find_if(
      parts, [](const std::string& part) { return part == "huggingface.co" || part == "hf.co"; });
  return parts.end() - host > 2 ? host[1] + "/" + host[2] : "";
}

}  // namespace

bool is_hub_id(const std::string& text) {
  const std::vector<std::string> parts = split(text, '/');
  return !text.empty() && parts.size() <= 2 && std::ranges::all_of(parts, is_plain_word);
}

void check_hub_keys(const v1::ModelSource& model) {
  if (const std::string meant = id_in_address(model.name()); is_hub_id(meant))
    throw JobError("model.name", "model.name takes an id, not an address; did you mean {}?", meant);
  if (!is_hub_id(model.name())) {
    throw JobError("model.name",
                   "model.name is '{}', but must be an id on the Hugging Face Hub, such as Qwen/Qwen3-0.6B; "
                   "a folder goes in model.path",
                   one_line(model.name().substr(0, 200)));
  }
  const std::vector<std::string> parts = split(model.revision(), '/');
  if (model.revision().empty() || parts.size() > 8 || !std::ranges::all_of(parts, is_plain_word))
    throw JobError("model.revision", "model.revision must be a branch, a tag or a commit, such as main");
}

std::string model_identity(const v1::ModelSource& model) {
  return model.name().empty() ? model.path() : model.name() + "@" + model.commit();
}

void read_model(const Field& field, const fs::path& folder, v1::ModelSource& model) {
  const Section section = job_section(field.required("model.name, model.path or model.config"));
  refuse_two_sources(section);
  if (section["revision"] && !section["name"])
    throw JobError("model.revision", "model.revision needs model.name; add that, or remove it");
  if (section["adapter"]) model.set_adapter(section["adapter"].path(folder));
  if (section["name"]) {
    model.set_name(section["name"].text());
    model.set_revision(section["revision"].text("main"));
    check_hub_keys(model);
    if (is_visible(folder / model.name() / "config.json"))
      throw JobError("model.name", "model.name: {} is a folder here; give it as model.path", model.name());
  } else if (section["path"]) {
    model.set_path(section["path"].path(folder));
    if (is_visible(model.path())) model.set_config_json(read_model_config(model.path()));
  } else if (const Field config = section["config"]) {
    if (config.node()->kind != Kind::kMap) config.expected("a section with config.json's keys");
    model.set_config_json(to_json(*config.node()).dump());
    job_section(config, model_config_keys(model));  // refuses unknown keys
  }
}

void read_lora(const Field& field, v1::Job& job) {
  const bool is_section = field && field.node()->kind == Kind::kMap;
  const bool has_adapter = !job.model().adapter().empty();
  if (!is_section && !field.boolean(has_adapter)) {
    if (!has_adapter) return;
    throw JobError(
        "lora",
        "model.adapter is trained with LoRA; remove 'lora: false', or give a merged model as model.path");
  }
  const Section section = job_section(is_section ? field : Field(nullptr, "lora"));
  // An adapter's own values fill in what the job leaves out.
  const auto is_read = [&](const char* key) { return section[key] || !has_adapter; };
  v1::Lora& lora = *job.mutable_lora();
  if (is_read("rank")) lora.set_rank(section["rank"].int32(kDefaultLoraRank));
  if (is_read("alpha")) lora.set_alpha(section["alpha"].number(2.0 * lora.rank()));
  if (is_read("rslora")) lora.set_rslora(section["rslora"].boolean(false));
  if (section["rank"] && lora.rank() == 0) section["rank"].expected("1 or more");
  if (section["alpha"] && lora.alpha() == 0) section["alpha"].expected("above 0");
  const std::vector<std::string> targets = section["targets"].texts();
  if (section["targets"] && targets.empty())
    section["targets"].expected("all, or names such as [q_proj, v_proj]");
  if (has_adapter || targets != std::vector<std::string>{"all"})
    lora.mutable_targets()->Add(targets.begin(), targets.end());
}

void read_export(const Field& field, v1::ExportOptions& options) {
  const Section section = job_section(field);
  options.set_dtype(section["dtype"].choice<v1::ExportDtype>());
  options.set_skips_merge(!section["merge"].boolean(true));
}

double default_learning_rate(const v1::Job& job) {
  const v1::ModelSource& model = job.model();
  const bool is_pretrained = !model.path().empty() || !model.name().empty();
  return is_pretrained && !uses_lora(job) ? 2e-5 : 3e-4;
}

}  // namespace tlcoord
