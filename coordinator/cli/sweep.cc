#include "coordinator/cli/sweep.h"

#include <set>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/plain_characters.h"
#include "common/base/text.h"
#include "coordinator/cli/job_argument.h"

namespace tlcoord {
namespace {

constexpr size_t kMostJobs = 1000;
constexpr size_t kLongestLabel = 100;

struct SweptKey {
  std::string key;
  std::vector<std::string> values;
};

// At the commas outside brackets and quotes, so that a value may be a list.
std::vector<std::string> split_values(std::string_view text) {
  std::vector<std::string> values(1);
  int depth = 0;
  char quote = 0;
  for (const char c : text) {
    if (c == ',' && depth == 0 && quote == 0) {
      values.emplace_back();
      continue;
    }
    if (quote != 0) {
      if (c == quote) quote = 0;
    } else if ((c == '"' || c == '\'') && (depth > 0 || trim(values.back()).empty())) {
      quote = c;
    } else {
      depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    }
    values.back() += c;
  }
  for (std::string& value : values) value = std::string(trim(value));
  return values;
}

std::vector<SweptKey> parse_sweeps(const std::vector<std::string>& flags) {
  std::vector<SweptKey> keys;
  size_t jobs = 1;
  for (const std::string& flag : flags) {
    const size_t equals = flag.find('=');
    const SweptKey swept{flag.substr(0, equals),
                         split_values(equals == std::string::npos ? "" : flag.substr(equals + 1))};
    if (swept.key.empty() || std::ranges::count(swept.values, "") > 0)
      throw InputError("--sweep is '{}'; give a key and its values, such as train.optimizer.lr=1e-4,3e-4",
                       flag);
    if (std::ranges::count(keys, swept.key, &SweptKey::key) > 0)
      throw InputError("--sweep has {} twice; list all its values in one", swept.key);
    if (std::set(swept.values.begin(), swept.values.end()).size() < swept.values.size())
      throw InputError("--sweep {} has a value twice; remove one", flag);
    jobs *= swept.values.size();
    if (jobs > kMostJobs)
      throw InputError("the sweep has over {} jobs, which is the limit; split it", kMostJobs);
    keys.push_back(swept);
  }
  return keys;
}

std::string unquoted(const std::string& value) {
  if (value.size() > 1 && value.starts_with('\'') && value.ends_with('\''))
    return value.substr(1, value.size() - 2);
  const Json json = Json::parse(value.starts_with('"') ? value : "", nullptr, false);
  return json.is_string() ? json.get<std::string>() : value;
}

// Fit for a folder's name. Where that loses something, a hash keeps labels apart.
std::string as_label(const std::string& settings) {
  std::string label = settings.substr(0, kLongestLabel);
  std::ranges::replace_if(
      label, [](char c) { return !is_alphanumeric_or(c, "._=+-"); }, '_');
  return label == settings ? label : fmt::format("{}-{}", label, to_hex(checksum(settings)).substr(0, 6));
}

JobFile load_combination(Arguments arguments, const std::vector<SweptKey>& keys,
                         const std::vector<size_t>& choices) {
  std::vector<std::string> settings;
  for (size_t index = 0; index < keys.size(); ++index) {
    const std::string& key = keys[index].key;
    const std::string& value = keys[index].values[choices[index]];
    // --set takes a variable's value as it is, and here a value needs quotes to hold a comma.
    arguments.overrides.push_back(key + "=" + (key.starts_with("env.") ? unquoted(value) : value));
    settings.push_back(split(key, '.').back() + "=" + unquoted(value));
  }
  JobFile file = load_job(arguments);
  if (keys.empty()) return file;
  const std::string suffix = "-" + as_label(join(settings, "-"));
  const auto is_all_that_varies = [&](const char* key) { return keys.size() == 1 && keys[0].key == key; };
  if (!is_all_that_varies("name")) file.job.set_name(file.job.name() + suffix);
  if (!is_all_that_varies("output")) file.job.set_output(file.job.output() + suffix);
  file.locating([&] { check_job(file.job); });
  return file;
}

}  // namespace

std::vector<JobFile> load_sweep(const Arguments& arguments) {
  const std::vector<SweptKey> keys = parse_sweeps(arguments.sweeps);
  std::vector<JobFile> files;
  std::vector<size_t> choices(keys.size());
  for (int64_t index = 0; index >= 0;) {
    files.push_back(load_combination(arguments, keys, choices));
    for (index = std::ssize(keys) - 1; index >= 0 && ++choices[index] == keys[index].values.size(); --index)
      choices[index] = 0;
  }
  return files;
}

}  // namespace tlcoord
