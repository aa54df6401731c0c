#include "common/model/families/config_reader.h"

#include <algorithm>

#include "common/base/files.h"
#include "common/base/text.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

bool is_one_of(const Json& value, const std::vector<std::string>& names) {
  return value.is_string() && std::ranges::count(names, value.get<std::string>()) > 0;
}

std::string config_file_of(const v1::ModelSource& model) {
  const fs::path source = model.name().empty() ? model.path() : model.name();
  return source.empty() ? "" : (source / "config.json").string();
}

}  // namespace

ConfigReader::ConfigReader(const v1::ModelSource& model)
    : file_(config_file_of(model)), file_key_(model.name().empty() ? "model.path" : "model.name") {
  try {
    json_ = parse_json_object(model.config_json(), file_.empty() ? "model.config" : file_);
  } catch (const InputError& error) {
    throw JobError("model", "{}", error.what());
  }
}

const Json& ConfigReader::ask(const std::string& key) const {
  if (prefix_.empty()) record_->keys.insert(key);
  return member(json_, key);
}

template <typename Value>
Value ConfigReader::remember(const std::string& key, Value value) const {
  record_->settings[setting_prefix_ + key] = Json(value).dump();
  return value;
}

ConfigReader ConfigReader::section(const std::string& key) const {
  const Json& value = ask(key);
  if (!value.is_null() && !value.is_object()) refuse(key, "it must be a section of keys");
  ConfigReader inner = *this;
  inner.prefix_ += key + ".";
  if (key != "rope_scaling" && key != "rope_parameters" && key != "text_config")
    inner.setting_prefix_ += key + ".";
  inner.json_ = value.is_null() ? Json::object() : value;
  return inner;
}

void ConfigReader::merge_alias(const std::string& key, const std::string& alias) {
  ask(alias);
  if (!json_.contains(alias)) return;
  if (json_.value(key, json_[alias]) != json_[alias])
    refuse(alias, fmt::format("it contradicts {}; keep one", key));
  json_[key] = json_[alias];
}

void ConfigReader::update_from(const ConfigReader& other) {
  json_.update(other.json_);
  prefix_ = other.prefix_;
}

void ConfigReader::merge_value_alias(const std::string& key, const std::string& value,
                                     const std::string& alias) {
  if (ask(key) == alias) json_[key] = value;
}

void ConfigReader::ignore(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) ask(key);
}

void ConfigReader::refuse(const std::string& key, std::string_view problem) const {
  const std::string value = printable(json_.contains(key) ? json_[key].dump().substr(0, 80) : "unset");
  const std::string name = prefix_ + key;
  if (file_.empty())
    throw JobError("model.config." + name, "model.config.{} is {}: {}", name, value, problem);
  throw JobError(file_key_, "{}: {} is {}: {}", file_, name, value, problem);
}

int ConfigReader::count(const std::string& key, int fallback, int most, int least) const {
  const Json& value = ask(key);
  if (value.is_null()) return remember(key, fallback);
  if (!value.is_number_integer() || value < least || value > most)
    refuse(key, fmt::format("it must be a whole number from {} to {}", least, most));
  return remember(key, value.get<int>());
}

int ConfigReader::nullable_count(const std::string& key, int if_missing, int if_null, int most) const {
  return count(key, json_.contains(key) ? if_null : if_missing, most);
}

double ConfigReader::number(const std::string& key, double fallback, double least, double most) const {
  const Json& value = ask(key);
  if (value.is_null()) return remember(key, fallback);
  if (!value.is_number() || value < least || value > most)
    refuse(key, fmt::format("it must be a number from {} to {}", least, most));
  return remember(key, value.get<double>());
}

bool ConfigReader::flag(const std::string& key, bool fallback) const {
  const Json& value = ask(key);
  if (value.is_null()) return remember(key, fallback);
  if (!value.is_boolean()) refuse(key, "it must be true or false");
  return remember(key, value.get<bool>());
}

std::string ConfigReader::one_of(const std::string& key, const std::vector<std::string>& supported) const {
  const Json& value = ask(key);
  if (value.is_null()) return remember(key, supported.front());
  if (!is_one_of(value, supported))
    refuse(key, fmt::format("this release supports only {}", join(supported, ", ")));
  return remember(key, value.get<std::string>());
}

std::vector<double> ConfigReader::numbers(const std::string& key, int length, double least,
                                          double most) const {
  const Json& list = ask(key);
  if (list.is_null()) return {};
  const auto is_valid = [&](const Json& value) {
    return value.is_number() && value >= least && value <= most;
  };
  if (!list.is_array() || std::ssize(list) != length || !std::all_of(list.begin(), list.end(), is_valid))
    refuse(key, fmt::format("it must list {} numbers from {} to {}", length, least, most));
  return remember(key, list.get<std::vector<double>>());
}

std::vector<int> ConfigReader::whole_numbers(const std::string& key, int most) const {
  const Json& list = ask(key);
  if (list.is_null()) return remember(key, std::vector<int>());
  const auto is_valid = [&](const Json& value) {
    return value.is_number_integer() && value >= 0 && value <= most;
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_valid))
    refuse(key, fmt::format("it must list whole numbers from 0 to {}", most));
  return remember(key, list.get<std::vector<int>>());
}

std::vector<std::string> ConfigReader::each_one_of(const std::string& key, int length,
                                                   const std::vector<std::string>& supported) const {
  const Json& list = ask(key);
  if (list.is_null()) return {};
  const auto is_valid = [&](const Json& value) { return is_one_of(value, supported); };
  if (!list.is_array() || std::ssize(list) != length || !std::all_of(list.begin(), list.end(), is_valid))
    refuse(key, fmt::format("it must list {} values, each {}", length, join(supported, " or ")));
  return remember(key, list.get<std::vector<std::string>>());
}

}  // namespace tlcoord
