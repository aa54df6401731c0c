#include "common/spec/job_file.h"

#include "common/base/text.h"
#include "common/spec/job_check.h"
#include "common/spec/job_keys.h"

namespace tlcoord {
namespace {

// Keys that are written in the file and mean nothing for this kind of job.
std::vector<std::string> idle_keys(const YamlNode& document, const v1::Job& job) {
  std::vector<std::string> keys = {"workdir", "fault_tolerance.warm_restart"};
  if (is_command(job)) {
    keys = {"precision",
            "communication",
            "memory",
            "hardware",
            "parallel.schedule",
            "parallel.virtual_stages",
            "resources.max_memory_per_device"};
  }
  const auto add = [&](std::initializer_list<const char*> more) {
    keys.insert(keys.end(), more.begin(), more.end());
  };
  if (job.task() != v1::TASK_GENERATE) add({"generate"});
  if (job.task() == v1::TASK_COLLECTIVES)
    add({"communication.sync", "communication.compression", "memory", "hardware"});
  if (has_model(job) && !is_training(job)) {
    add({"data.train", "data.shuffle", "train.steps", "train.global_batch_size", "train.validate_every",
         "train.on_data_change", "train.optimizer", "train.dynamic_batching", "parallel.schedule",
         "communication.bucket_size", "communication.overlap", "communication.sync",
         "communication.compression", "memory", "parallel.virtual_stages", "fault_tolerance.checkpoint_every",
         "fault_tolerance.keep_checkpoints", "fault_tolerance.snapshot_every"});
  }
  if (job.task() == v1::TASK_GENERATE) add({"data.validation", "data.format", "train.micro_batch_size"});
  std::erase_if(keys, [&](const std::string& key) {
    const YamlNode* node = &document;
    for (const std::string& part : split(key, '.')) node = node != nullptr ? node->find(part) : nullptr;
    return node == nullptr || node->kind == YamlNode::Kind::kNull;
  });
  return keys;
}

std::string kind_of_job(const v1::Job& job, const std::vector<std::string>& idle) {
  if (is_command(job)) return "a job with a command";
  const auto is_for_commands = [](const std::string& key) {
    return key == "workdir" || key == "fault_tolerance.warm_restart";
  };
  if (std::ranges::all_of(idle, is_for_commands)) return "a job without a command";
  return fmt::format("'task: {}'", to_lower(v1::Task_Name(job.task()).substr(std::size("TASK"))));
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
  if (const std::vector<std::string> idle = idle_keys(file.document, file.job); !idle.empty())
    file.notice = fmt::format("{}: no effect on {}", join(idle, ", "), kind_of_job(file.job, idle));
  return file;
}

}  // namespace tlcoord
