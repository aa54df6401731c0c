#include "worker/engine/runtime/base_model.h"

#include <string>

#include "common/base/log.h"
#include "common/output/hub_cache.h"
#include "common/spec/model_keys.h"
#include "common/spec/task.h"
#include "common/weights/checkpoint_folder.h"
#include "proto/job.proto.h"
#include "proto/job/model.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

bool needs_base_model(const v1::RankStart& start) {
  if (start.plan().architecture().has_adapters()) return true;
  if (!task_of(start.job()).trains) return start.preparation().model_path().empty();
  return list_checkpoints(fs::path(start.job().output()) / "checkpoints").empty();
}

}  // namespace

v1::RankStart with_hub_model(v1::RankStart start, Groups& groups, Supervisor& supervisor) {
  if (start.job().model().name().empty()) return start;
  const auto report = [&](const std::string& activity) {
    v1::Progress progress;
    progress.set_summary(activity);
    supervisor.report(progress);
  };
  const HubCache cache(start.job(), report);
  v1::ModelSource& model = *start.mutable_job()->mutable_model();
  model.set_path(cache.folder_of(model));
  const bool downloads = start.local_rank() == 0 && !cache.missing(model, HubCache::Files::kAll).empty() &&
                         needs_base_model(start);
  if (groups.all_agree(!downloads)) return start;

  if (downloads) {
    log::info("downloading {}", model_identity(model));
    cache.download(model, HubCache::Files::kAll);
    report("downloaded " + model.name());
  }
  // A download may take longer than a collective may wait.
  supervisor.barrier("downloaded", groups.world().rank(), groups.world().size());
  return start;
}

}  // namespace tlcoord
