#include "common/output/run_record.h"

#include "common/base/json_integers.h"
#include "common/base/text.h"
#include "common/model/model_config.h"
#include "common/output/output_folder.h"
#include "common/spec/job_text.h"
#include "common/spec/model_keys.h"
#include "common/weights/checkpoint_folder.h"
#include "common/weights/export.h"
#include "common/weights/lora_run.h"
#include "proto/job/model.proto.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunRecord, identity, settings, config_json, exported_step, has_diverged)

namespace {

constexpr int kVersion = 1;
constexpr int64_t kMaxRecordBytes = 1 << 20;

v1::ModelSource model_of(const RunRecord& record) {
  v1::ModelSource model;
  model.set_config_json(record.config_json);
  return model;
}

std::string describe_base(const RunRecord& record) {
  if (!record.settings.contains(kModelRevisionKey) || !record.settings.contains(kModelPathKey))
    return "model.path";
  return "model.name " + join(split(record.settings.at(kModelPathKey), '@'), " at model.revision ");
}

}  // namespace

RunSettings settings_of(const v1::Job& job) {
  OrderedJson document = job_document(job);
  OrderedJson& optimizer = document["train"]["optimizer"];
  // As counts, however the job states them.
  optimizer["warmup_steps"] = job.train().optimizer().warmup_steps();
  optimizer["decay_steps"] = job.train().optimizer().decay_steps();
  if (optimizer.contains("cooldown_steps"))
    optimizer["cooldown_steps"] = job.train().optimizer().cooldown_steps();
  if (job.train().optimizer().schedule() == v1::RATE_SCHEDULE_CONSTANT) {
    optimizer.erase("decay_steps");
    optimizer.erase("min_lr");
  }
  RunSettings settings = {{"train.steps", std::to_string(job.train().steps())},
                          {kModelPathKey, model_identity(job.model())}};
  if (!job.model().name().empty()) settings[kModelRevisionKey] = job.model().revision();
  const auto add = [&](const char* prefix, const OrderedJson& section) {
    for (const auto& [key, value] : section.items())
      settings[prefix + key] = value.is_string() ? value.get<std::string>() : value.dump();
  };
  add("train.optimizer.", optimizer);
  add("communication.compression.", document["communication"]["compression"]);
  return settings;
}

std::string to_text(const RunRecord& record) {
  Json json = record;
  json["version"] = kVersion;
  return json.dump(1) + "\n";
}

RunRecord parse_run_record(std::string_view text, const std::string& source) {
  const Json json = parse_json_object(text, source);
  if (const Json& version = member(json, "version"); version.is_number() && version > kVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord", source,
                     version.dump(), kVersion);
  }
  const auto damaged = [&] {
    return InputError("{} is damaged, or tlcoord did not write it; move it away", source);
  };
  if (!has_only_integers(json)) throw damaged();
  try {
    return json;
  } catch (const Json::exception&) {
    throw damaged();
  }
}

std::optional<RunRecord> read_run_record(const fs::path& output) {
  const fs::path path = output / kRunRecordName;
  if (!path_exists(path)) return std::nullopt;
  return parse_run_record(read_file(path, kMaxRecordBytes), path);
}

void write_run_record(const fs::path& output, const RunRecord& record) {
  write_file_atomically(output / kRunRecordName, to_text(record));
}

bool has_other_data(const RunRecord& saved, const RunRecord& given) {
  return saved.identity.data != given.identity.data ||
         (saved.settings.contains(kTrainingDataKey) &&
          saved.settings.at(kTrainingDataKey) != given.settings.at(kTrainingDataKey));
}

std::vector<std::string> identity_differences(const RunRecord& saved, const RunRecord& given,
                                              bool allows_other_data) {
  std::vector<std::string> differences;
  const auto compare = [&](const char* key, auto RunIdentity::*field) {
    if (saved.identity.*field != given.identity.*field)
      differences.push_back(fmt::format("{} {}, not {}", key, saved.identity.*field, given.identity.*field));
  };
  if (saved.identity.initial_weights != given.identity.initial_weights)
    differences.push_back(fmt::format("another model to start from ({})", describe_base(saved)));
  if (!allows_other_data && has_other_data(saved, given))
    differences.emplace_back(
        "other data (data.train, or one of data's tokenizer, validation_split, loss_on, chat_template and "
        "document_mask; 'train.on_data_change: "
        "continue' allows that)");
  compare("train.seed", &RunIdentity::seed);
  compare("data.shuffle", &RunIdentity::shuffle);
  compare("data.sequence_length", &RunIdentity::sequence_length);
  compare("train.global_batch_size", &RunIdentity::global_batch_size);
  for (std::string& difference : lora_differences(saved.settings, given.settings))
    differences.push_back(std::move(difference));
  const std::vector<std::string> in_model = architecture_differences(model_of(saved), model_of(given));
  if (!in_model.empty()) differences.push_back(fmt::format("another model ({})", join(in_model, "; ")));
  return differences;
}

void refuse_other_run(const fs::path& output, const std::vector<std::string>& differences) {
  throw InputError(
      "the steps so far in {} were made with {}; restore that to resume, choose another output, or pass "
      "--fresh "
      "to start over",
      output.string(), join(differences, ", and "));
}

EarlierRun find_earlier_run(const fs::path& output) {
  const fs::path metrics = output / kMetricsName;
  EarlierRun run{
      .of_folder = read_run_record(output),
      .has_model = holds_our_export(output / kModelName) || holds_our_export(output / kAdapterName),
      .has_metrics = path_exists(metrics) && File::open_to_read(metrics).size() > 0};
  const std::vector<CheckpointName> names = list_checkpoints(output / "checkpoints");
  for (const CheckpointName name : names) {
    const fs::path path = output / "checkpoints" / name.to_string();
    try {
      const CheckpointReader reader(path);
      run.manifest = reader.manifest();
      run.of_checkpoint = {run.manifest.identity, run.manifest.settings,
                           reader.model_files().at("config.json")};
      run.checkpoint = path;
      return run;
    } catch (const DamagedCheckpoint&) {
      continue;  // the ranks report a damaged checkpoint when they skip it
    }
  }
  if (!names.empty()) refuse_damaged_checkpoints(output);
  return run;
}

void refuse_damaged_checkpoints(const fs::path& output) {
  throw InputError(
      "every checkpoint in {} is damaged; restore one from a copy, or pass --fresh to start over",
      (output / "checkpoints").string());
}

}  // namespace tlcoord
