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
  const std::string prefix = model.name() + "@";
  if (!run.settings.contains(kModelRevisionKey) || !run.settings.contains(kModelPathKey) ||
      !run.settings.at(kModelPathKey).starts_with(prefix))
    return false;
  const std::string commit = run.settings.at(kModelPathKey).substr(prefix.size());
  const std::string& revision = run.settings.at(kModelRevisionKey);
  if (model.revision() != revision && model.revision() != commit) return false;
  model.set_revision(revision);  // so that running job.yaml does not make the run forget its first job file
  model.set_commit(commit);
  return true;
}

bool holds_all_weights(const v1::Job& job, const EarlierRun& earlier, const RunRecord& run) {
  if (uses_lora(job) || is_lora_run(run.settings)) return false;
  return earlier.has_checkpoint() || (!task_of(job).trains && earlier.has_model);
}

}  // namespace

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
