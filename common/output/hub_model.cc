#include "common/output/hub_model.h"

#include <string>

#include "common/spec/job_model.h"
#include "common/spec/task.h"
#include "common/weights/hugging_face.h"
#include "common/weights/lora_run.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

// Takes the run's commit if the job names the same model, and the same revision or that very commit.
bool keep_commit_of(const RunRecord& run, v1::ModelSource& model) {
  const std::optional<v1::ModelSource> base = hub_model_of(run.settings);
  if (!base || base->name() != model.name()) return false;
  if (model.revision() != base->revision() && model.revision() != base->commit()) return false;
  // The run keeps its first revision too, so that its first job file still works after job.yaml has been run.
  model.set_revision(base->revision());
  model.set_commit(base->commit());
  return true;
}

bool holds_all_weights(const v1::Job& job, const EarlierRun& earlier, const RunRecord& run) {
  if (uses_lora(job) || is_lora_run(run.settings)) return false;
  return earlier.has_checkpoint() || (!task_of(job).trains && earlier.has_model);
}

}  // namespace

std::optional<v1::ModelSource> hub_model_of(const RunSettings& settings) {
  if (!settings.contains(kModelRevisionKey) || !settings.contains(kModelPathKey)) return std::nullopt;
  const std::string& identity = settings.at(kModelPathKey);
  v1::ModelSource model;
  model.set_name(identity.substr(0, identity.find('@')));
  model.set_commit(identity.substr(identity.find('@') + 1));
  model.set_revision(settings.at(kModelRevisionKey));
  return model;
}

void find_hub_model(v1::Job& job, const EarlierRun& earlier, const HubCache& cache, const Notify& notify) {
  if (job.model().name().empty()) return;
  v1::ModelSource& model = *job.mutable_model();
  const RunRecord run =
      earlier.has_checkpoint() ? earlier.of_checkpoint : earlier.of_folder.value_or(RunRecord());
  const bool is_replaced = keep_commit_of(run, model) && holds_all_weights(job, earlier, run) &&
                           !has_pretrained_weights(cache.folder_of(model));
  if (is_replaced) {
    model.clear_files();
  } else {
    cache.resolve(model, notify);
  }
  model.set_path(cache.folder_of(model));
}

}  // namespace tlcoord
