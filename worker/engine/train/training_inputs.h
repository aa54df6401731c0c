#pragma once

#include "common/output/run_record.h"
#include "common/weights/checkpoint.h"
#include "worker/engine/comm/groups.h"
#include "worker/engine/comm/supervisor.h"
#include "worker/engine/model/parameters.h"
#include "worker/engine/train/prefetched_samples.h"

namespace tlcoord {

// What the prepare step found, opened on this rank.
struct TrainingInputs {
  std::unique_ptr<PrefetchedSamples> training;    // null when evaluating
  std::unique_ptr<PrefetchedSamples> validation;  // may be null
  std::vector<std::string> validation_files;
  ModelFiles model_files;  // on rank 0
  RunRecord record;
};

// All of these are collective, and refuse files that differ between nodes.
std::string agreed_fingerprint(const char* key, uint64_t fingerprint, const v1::RankStart& start,
                               Groups& groups);
// The trained model that the prepare step found, else the job's own. Returns its fingerprint.
std::string load_initial_weights(Parameters& parameters, const v1::RankStart& start, Groups& groups);
TrainingInputs open_inputs(const v1::RankStart& start, Groups& groups, Supervisor& supervisor);

// Of the model that the job uses. Empty for random weights.
fs::path model_folder(const v1::RankStart& start);

// Which model an evaluation or a generation uses, in words.
std::string describe_model(const v1::RankStart& start);

}  // namespace tlcoord
