#include "coordinator/cli/local_model.h"

#include <functional>
#include <optional>

#include "common/model/model_config.h"
#include "common/output/hub_model.h"
#include "common/output/job_data.h"
#include "common/output/job_weights.h"
#include "common/spec/job_model.h"
#include "common/spec/task.h"
#include "common/weights/checkpoint.h"
#include "common/weights/hugging_face.h"
#include "common/weights/lora_run.h"
#include "coordinator/cli/terminal.h"
#include "coordinator/cli/text_output.h"
#include "proto/job/lora.proto.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

// This machine's cache, with its work and its notices on standard error.
struct ShownCache {
  explicit ShownCache(const v1::Job& job) : cache(job, std::bind_front(&ActivityLine::show, &activity)) {}

  ActivityLine activity;
  HubCache cache;
  Notify notify = [this](const std::string& notice) {
    activity.clear();
    show_notice(notice);
  };
};

fs::path fetch(v1::ModelSource model, HubCache::Files files) {
  ShownCache hub{v1::Job()};
  hub.cache.resolve(model, hub.notify);
  hub.cache.download(model, files);
  return hub.cache.folder_of(model);
}

}  // namespace

LocalModel find_local_model(v1::Job& job) {
  LocalModel found{.settled = job};
  try {
    if (!job.is_fresh() || !task_of(job).trains) found.earlier = find_earlier_run(job.output());
  } catch (const InputError&) {
    found.earlier = {};
  }
  ShownCache hub(job);
  find_hub_model(found.settled, found.earlier, hub.cache, hub.notify);
  const v1::ModelSource base = found.settled.model();
  job.mutable_model()->set_commit(base.commit());
  *job.mutable_model()->mutable_files() = base.files();

  TrainedModel trained;
  try {
    trained = find_trained_model(found.settled, found.earlier);
  } catch (const InputError&) {
    found.earlier = {};
  }
  const v1::Job stated = found.settled;
  found.settled = with_chat_date(with_model_from(found.settled, trained.folder), found.earlier);
  parse_model_config(found.settled.model());  // so that its errors are not taken for the data's
  // The frozen weights' type and a saved adapter's shape decide how much memory a job with LoRA needs.
  if (uses_lora(job) || !find_weights(stated, trained.folder).adapter.empty()) {
    settle_weights(stated, trained.folder, found.settled, [](const std::string& /*text*/) {});
    *job.mutable_lora() = found.settled.lora();
    job.mutable_model()->set_stored_dtype(found.settled.model().stored_dtype());
  }
  if (task_of(job).reads_datasets) hub.cache.download(base, HubCache::Files::kWithoutWeights);
  return found;
}

fs::path fetch_tokenizer(const std::string& name) {
  v1::ModelSource model;
  model.set_name(name);
  model.set_revision("main");
  return fetch(model, HubCache::Files::kWithoutWeights);
}

fs::path fetch_frozen_base(const fs::path& checkpoint) {
  const RunSettings settings = read_manifest(checkpoint).settings;
  const std::optional<v1::ModelSource> base = hub_model_of(settings);
  if (!base || !is_lora_run(settings)) return {};
  const fs::path cached = HubCache(v1::Job(), {}).folder_of(*base);
  return has_pretrained_weights(cached) ? cached : fetch(*base, HubCache::Files::kAll);
}

}  // namespace tlcoord
