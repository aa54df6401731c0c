#pragma once

// Which commit of model.name a job uses, and whether it needs that commit's files.

#include <optional>

#include "common/base/notify.h"
#include "common/output/hub_cache.h"
#include "common/output/run_record.h"

namespace tlcoord {

// For a job with a model.name, sets the model's commit, files and path, and gets its config.json. A run in
// the job's output keeps its commit. If that run's own files can replace a model that this node lacks, the
// model's `files` stay empty and the Hub is not asked. Does nothing to any other job.
void find_hub_model(v1::Job& job, const EarlierRun& earlier, const HubCache& cache, const Notify& notify);

// The name and the commit of the model that a run started from, if that is on the Hub.
std::optional<v1::ModelSource> hub_model_of(const RunSettings& settings);

}  // namespace tlcoord
