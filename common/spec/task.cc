#include "common/spec/task.h"

#include <algorithm>

#include "common/spec/output_names.h"
#include "common/spec/section.h"
#include "common/spec/task_checks.h"
#include "common/spec/task_keys.h"
#include "proto/job.proto.h"

namespace tlcoord {
namespace {

using Keys = std::vector<std::string>;

Keys concatenate(std::initializer_list<Keys> lists) {
  Keys all;
  for (const Keys& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Keys keys_for_commands() { return {"workdir"}; }

Keys keys_for_training() {
  return {"data.train",
          "data.shuffle",
          "data.validation_split",
          "train.steps",
          "train.epochs",
          "lora",
          "export",
          "monitoring.tensorboard",
          "train.global_batch_size",
          "train.validate_every",
          "train.on_data_change",
          "train.router_aux_loss",
          "train.optimizer",
          "train.dynamic_batching",
          "parallel.schedule",
          "parallel.zero",
          "parallel.zero_group",
          "communication.bucket_size",
          "communication.overlap",
          "communication.sync",
          "communication.compression",
          "memory",
          "parallel.virtual_stages",
          "fault_tolerance.checkpoint_every",
          "fault_tolerance.keep_checkpoints",
          "fault_tolerance.snapshot_every"};
}

Task train_task() {
  return {
      .id = v1::TASK_TRAIN,
      .name = name_of(v1::TASK_TRAIN),
      .has_model = true,
      .trains = true,
      .reads_datasets = true,
      .takes_snapshots = true,
      .ignored_keys = concatenate({keys_for_commands(), {"generate"}}),
      .read_keys = read_training_keys,
      .check_keys = check_training_keys,
      .add_notices = add_training_notices,
      // With the results of evaluating and generating, since those describe the model that it replaces.
      .output_files = {kEvaluationName, kCompletionsName, kCompletionsSettingsName, "checkpoints", kModelName,
                       kAdapterName, kBestName, kMetricsName, kTraceName, "job.yaml", "tlcoord-job.yaml",
                       "run.log", "tlcoord-run.log", kTensorBoardName, kRunRecordName},
      .reports_loss = true};
}

Task evaluate_task() {
  return {.id = v1::TASK_EVALUATE,
          .name = name_of(v1::TASK_EVALUATE),
          .has_model = true,
          .reads_datasets = true,
          .ignored_keys = concatenate({keys_for_commands(), {"generate"}, keys_for_training()}),
          .read_keys = read_evaluation_keys,
          .check_keys = check_evaluation_keys,
          .output_files = {kEvaluationName},
          .progress_unit = "sample",
          .reports_loss = true};
}

Task generate_task() {
  const Keys keys_for_datasets = {"data.validation",        "data.format",
                                  "data.loss_on",           "data.document_mask",
                                  "train.micro_batch_size", "parallel.sequence_parallel"};
  return {.id = v1::TASK_GENERATE,
          .name = name_of(v1::TASK_GENERATE),
          .has_model = true,
          .uses_kv_cache = true,
          .ignored_keys = concatenate({keys_for_commands(), keys_for_training(), keys_for_datasets}),
          .read_keys = read_generation_keys,
          .check_keys = check_generation_keys,
          .add_notices = add_generation_notices,
          .output_files = {kCompletionsName, kCompletionsSettingsName},
          .progress_unit = "prompt",
          .stop_message = "stopped; the same job goes on after its last completion"};
}

Task collectives_task() {
  const Keys keys_for_models = {
      "generate", "communication.sync", "communication.compression", "memory",
      "hardware", "parallel.zero",      "parallel.zero_group",       "parallel.sequence_parallel"};
  return {.id = v1::TASK_COLLECTIVES,
          .name = name_of(v1::TASK_COLLECTIVES),
          .may_be_elastic = false,
          .ignored_keys = concatenate({keys_for_commands(), keys_for_models}),
          .read_keys = read_collectives_keys,
          .check_keys = check_collectives_keys};
}

Task command_task() {
  return {.id = v1::TASK_COMMAND,
          .name = name_of(v1::TASK_COMMAND),
          .runs_user_program = true,
          .takes_snapshots = true,  // any program may turn out to use tlcoord.torch.State
          .default_max_restarts = 0,
          .ignored_keys = {"precision", "communication", "memory", "hardware", "parallel.schedule",
                           "parallel.ep", "parallel.virtual_stages", "parallel.zero", "parallel.zero_group",
                           "parallel.sequence_parallel", "resources.max_memory_per_device", "generate",
                           "export", "monitoring.tensorboard"},
          .read_keys = read_command_keys,
          .check_keys = check_command_keys,
          .reports_loss = true};
}

// The first is the default.
const std::vector<Task>& all_tasks() {
  // Never destroyed, since a daemon's threads may still ask while the process exits.
  static const auto* const kTasks = new std::vector<Task>{train_task(), evaluate_task(), generate_task(),
                                                          collectives_task(), command_task()};
  return *kTasks;
}

}  // namespace

const Task& task_of(v1::Task id) {
  static const Task kUnknown{.name = "unknown"};
  const auto found = std::ranges::find(all_tasks(), id, &Task::id);
  return found != all_tasks().end() ? *found : kUnknown;
}

const Task& task_of(const v1::Job& job) { return task_of(job.task()); }

const Task& read_task(const Section& top) {
  if (top["command"]) return task_of(v1::TASK_COMMAND);
  std::vector<std::string> names;
  for (const Task& task : all_tasks()) {
    if (!task.runs_user_program) names.push_back(task.name);
  }
  return *std::ranges::find(all_tasks(), names[top["task"].choice(names)], &Task::name);
}

bool is_only_for_commands(const std::string& key) { return std::ranges::count(keys_for_commands(), key) > 0; }

}  // namespace tlcoord
