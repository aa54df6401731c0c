#pragma once

#include "common/weights/hugging_face.h"
#include "worker/engine/comm/groups.h"
#include "worker/engine/comm/supervisor.h"
#include "worker/engine/data/corpus.h"
#include "worker/engine/model/parameters.h"

namespace tlcoord {

// The user's files, opened and checked.
struct TrainingInputs {
  std::unique_ptr<SampleSource> training;
  std::unique_ptr<SampleSource> validation;       // may be null
  std::unique_ptr<PretrainedWeights> pretrained;  // null: random weights
  ModelFiles model_files;
  RunIdentity identity;
};

// All of these are collective, and refuse files that differ between nodes.
std::string agreed_fingerprint(const char* key, uint64_t fingerprint, const v1::RankStart& start,
                               Groups& groups);
void tokenise_together(Corpus& corpus, Groups& groups, Supervisor& supervisor);
// For a task that never resumes from a checkpoint. Returns their fingerprint.
std::string load_initial_weights(Parameters& parameters, const v1::RankStart& start, Groups& groups);
TrainingInputs open_training_inputs(const v1::RankStart& start, Groups& groups, Supervisor& supervisor);

}  // namespace tlcoord
