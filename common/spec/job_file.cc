#include "common/spec/job_file.h"

#include "common/base/text.h"
#include "common/spec/job_keys.h"
#include "common/spec/task.h"

namespace tlcoord {
namespace {

bool is_written(const YamlNode& document, const std::string& dotted_key) {
  const YamlNode* node = &document;
  for (const std::string& part : split(dotted_key, '.')) node = node != nullptr ? node->find(part) : nullptr;
  return node != nullptr && node->kind != YamlNode::Kind::kNull;
}

// Empty unless the file has keys that its task ignores.
std::string describe_ignored_keys(const YamlNode& document, const Task& task) {
  std::vector<std::string> keys = task.ignored_keys;
  std::erase_if(keys, [&](const std::string& key) { return !is_written(document, key); });
  if (task.reads_datasets && is_written(document, "data.validation_split"))
    std::erase_if(
        keys, [](const std::string& key) { return key == "data.train" || key == "data.validation_split"; });
  if (keys.empty()) return "";
  std::string kind_of_job = fmt::format("'task: {}'", task.name);
  if (task.runs_user_program) {
    kind_of_job = "a job with a command";
  } else if (std::ranges::all_of(keys, is_only_for_commands)) {
    kind_of_job = "a job without a command";
  }
  return fmt::format("{}: no effect on {}", join(keys, ", "), kind_of_job);
}

}  // namespace

JobFile load_job_file(const fs::path& path, const std::vector<std::string>& overrides) {
  return read_job_document(load_yaml(path), path, overrides);
}

JobFile read_job_document(YamlNode document, const fs::path& path,
                          const std::vector<std::string>& overrides) {
  JobFile file{.document = std::move(document)};
  for (const std::string& assignment : overrides) apply_override(file.document, assignment);
  file.job = file.locating([&] { return read_job(file.document, path); });
  file.notice = describe_ignored_keys(file.document, task_of(file.job));
  if (task_of(file.job).trains && is_written(file.document, "train.steps") &&
      is_written(file.document, "train.epochs"))
    file.notice +=
        fmt::format("{}train.epochs: no effect, since train.steps is set", file.notice.empty() ? "" : "; ");
  return file;
}

}  // namespace tlcoord
