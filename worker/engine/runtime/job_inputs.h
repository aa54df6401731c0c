#pragma once

#include "common/data/datasets.h"
#include "common/output/run_record.h"
#include "common/weights/checkpoint.h"
#include "worker/engine/runtime/groups.h"
#include "worker/engine/runtime/supervisor.h"

namespace tlcoord {

// What the prepare step found, opened on this rank.
struct JobInputs {
  Datasets datasets;
  std::vector<std::string> validation_files;
  ModelFiles model_files;  // on rank 0
  RunRecord record;
};

// Collective. Refuses files that differ between nodes.
JobInputs open_inputs(const v1::RankStart& start, Groups& groups, Supervisor& supervisor);

}  // namespace tlcoord
