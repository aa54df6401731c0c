#pragma once

#include <optional>

#include "common/weights/manifest.h"
#include "proto/job.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {

// The model, data and settings of a training run. Each checkpoint stores them, and so does .run.json, in case
// the checkpoints are deleted.
struct RunRecord {
  RunIdentity identity;
  RunSettings settings;
  std::string config_json;
  int64_t exported_step = 0;
  bool has_diverged = false;
};

// Settings that identify files. Their values, such as checksums, are not shown to users.
inline constexpr const char* kTrainingDataKey = "data.train";
inline constexpr const char* kValidationDataKey = "data.validation";
inline constexpr const char* kModelPathKey = "model.path";          // its model_identity
inline constexpr const char* kModelRevisionKey = "model.revision";  // as stated, and only with a model.name

// Only a run on chats has it.
inline constexpr const char* kChatDateKey = "data.chat_date";

// The job's settings, except those that depend on its data or its model's files.
RunSettings settings_of(const v1::Job& job);

std::string to_text(const RunRecord& record);
RunRecord parse_run_record(std::string_view text, const std::string& source);
std::optional<RunRecord> read_run_record(const fs::path& output);
void write_run_record(const fs::path& output, const RunRecord& record);

bool has_other_data(const RunRecord& saved, const RunRecord& given);
// Why `given` cannot continue `saved`, each as "train.seed 0, not 1".
std::vector<std::string> identity_differences(const RunRecord& saved, const RunRecord& given,
                                              bool allows_other_data);
[[noreturn]] void refuse_other_run(const fs::path& output, const std::vector<std::string>& differences);

// What an output folder holds of a training run.
struct EarlierRun {
  fs::path checkpoint;  // the newest whose manifest is whole; empty if there is none
  Manifest manifest;    // of that checkpoint
  RunRecord of_checkpoint;
  std::optional<RunRecord> of_folder;
  bool has_model = false;  // an exported model or adapter
  bool has_metrics = false;

  bool has_checkpoint() const { return !checkpoint.empty(); }
  int64_t exported_step() const { return has_model && of_folder ? of_folder->exported_step : 0; }
};

// Refuses a folder in which all checkpoints are damaged.
EarlierRun find_earlier_run(const fs::path& output);
[[noreturn]] void refuse_damaged_checkpoints(const fs::path& output);

}  // namespace tlcoord
