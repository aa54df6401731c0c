#include "common/data/chat_setup.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <ctime>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/tokenizer/decode.h"
#include "proto/job/data.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxTemplateBytes = 1 << 20;
constexpr const char* kConfigName = "tokenizer_config.json";
constexpr const char* kMoreTemplates = "additional_chat_templates/";

bool is_template_file(const std::string& name) {
  return name.starts_with("chat_template.") || (name.starts_with(kMoreTemplates) && name.ends_with(".jinja"));
}

Json json_in(const TokenizerTexts& files, const char* name) {
  return files.contains(name) ? parse_json_object(files.at(name), name) : Json::object();
}

// The value of a `chat_template` key: a template, or a list of named ones.
std::map<std::string, std::string> templates_in(const Json& stated) {
  if (stated.is_string()) return {{"default", stated}};
  std::map<std::string, std::string> templates;
  for (const Json& entry : stated) {
    if (member(entry, "name").is_string() && member(entry, "template").is_string())
      templates[entry["name"]] = entry["template"];
  }
  return templates;
}

std::map<std::string, std::string> find_templates(const TokenizerTexts& files) {
  std::map<std::string, std::string> templates;
  if (files.contains(kChatTemplateName)) templates["default"] = files.at(kChatTemplateName);
  if (const auto found = files.find(std::string(kMoreTemplates) + "tool_use.jinja"); found != files.end())
    templates["tool_use"] = found->second;
  for (const char* name : {kConfigName, "chat_template.json"}) {
    if (!templates.contains("default"))
      templates.merge(templates_in(member(json_in(files, name), "chat_template")));
  }
  std::erase_if(templates,
                [](const auto& entry) { return entry.first != "default" && entry.first != "tool_use"; });
  return templates;
}

// bos_token, eos_token and the like. Where the files leave the first two out, Transformers takes them from
// the tokenizer's class, and we take them from what the tokenizer does.
std::map<std::string, std::string> find_special_tokens(const TokenizerTexts& files,
                                                       const TokenizerFile& tokenizer) {
  Json config = json_in(files, kConfigName);
  if (!config.contains("added_tokens_decoder")) config.update(json_in(files, "special_tokens_map.json"));
  if (!tokenizer.leading.empty()) config.emplace("bos_token", text_of_token(tokenizer, tokenizer.leading[0]));
  if (tokenizer.end_token && member(config, "eos_token").is_null()) {
    config["eos_token"] = text_of_token(tokenizer, *tokenizer.end_token);
    if (config["eos_token"] == "<|endoftext|>") config.emplace("bos_token", config["eos_token"]);  // as GPT-2
  }
  std::map<std::string, std::string> tokens;
  for (const auto& [key, value] : config.items()) {
    const Json& text = value.is_object() ? member(value, "content") : value;
    if (key.ends_with("_token") && text.is_string()) tokens[key] = text;
  }
  return tokens;
}

}  // namespace

ChatSetup::ChatSetup(const TokenizerTexts& files, const TokenizerFile& tokenizer, const v1::Data& data)
    : name(data.chat_template().empty() ? "the model's chat template" : data.chat_template()),
      date(data.chat_date().empty() ? todays_date() : data.chat_date()),
      loss_on(data.loss_on()) {
  try {
    special_tokens = find_special_tokens(files, tokenizer);
    templates = find_templates(files);
    if (!templates.contains("default")) {
      throw InputError(
          "this is a chat, but the tokenizer in {} has no chat template, as is usual for a base model; use "
          "an instruction-tuned model, or set data.chat_template to a Jinja file",
          fs::absolute(tokenizer.path).parent_path().string());
    }
    for (const auto& [kind, text] : templates) {
      if (std::ssize(text) > kMaxTemplateBytes || find_invalid_utf8(text) != std::string::npos)
        throw InputError("{} must be UTF-8 text of at most 1 MiB; set data.chat_template", name);
    }
  } catch (const InputError& error) {
    problem = error.what();
    templates.clear();
  }
}

uint64_t ChatSetup::template_checksum() const {
  return tlcoord::checksum(Json::array({templates, special_tokens}).dump());
}

uint64_t ChatSetup::checksum() const {
  return tlcoord::checksum(fmt::format("{} {}", date, loss_on), template_checksum()) | 1U;
}

void add_chat_templates(const fs::path& folder, TokenizerTexts& files) {
  constexpr int64_t kMaxFileBytes = 128 << 20;
  if (std::ranges::any_of(files, [](const auto& file) { return is_template_file(file.first); })) return;
  for (const std::string prefix : {"", kMoreTemplates}) {
    for (const std::string& entry : list_folder(fs::absolute(folder / "." / prefix))) {
      const std::string name = prefix + entry;
      if (is_template_file(name) && !fs::is_directory(folder / name))
        files[name] = read_file(folder / name, kMaxFileBytes);
    }
  }
}

void replace_chat_template(const fs::path& path, const fs::path& tokenizer, const std::string& model_config,
                           TokenizerTexts& files) {
  if (!path_exists(path)) {
    throw JobError("data.chat_template", "data.chat_template: there is no file {}; give a Jinja file's path",
                   path.string());
  }
  std::erase_if(files, [](const auto& file) { return is_template_file(file.first); });
  files[kChatTemplateName] = read_text_file(path, kMaxTemplateBytes);

  Json config = json_in(files, kConfigName);
  const Json before = config;
  config.erase("chat_template");
  // The template must get the same tokens from Transformers as from us.
  if (!config.contains("eos_token")) {
    for (const auto& [key, text] :
         find_special_tokens(files, parse_tokenizer(tokenizer, files, model_config)))
      config.emplace(key, text);
  }
  if (config != before) files[kConfigName] = config.dump(2) + "\n";
}

std::string todays_date() { return fmt::format("{:%Y-%m-%d}", fmt::localtime(std::time(nullptr))); }

}  // namespace tlcoord
