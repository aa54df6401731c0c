#pragma once

#include "proto/rank.proto.h"
#include "worker/engine/optim/model_state.h"
#include "worker/engine/runtime/groups.h"

namespace tlcoord {

// Collective. Refuses files that differ between nodes, naming the job key. Returns the fingerprint in hex.
std::string agreed_fingerprint(const char* key, uint64_t fingerprint, const v1::RankStart& start,
                               Groups& groups);

// Collective. Loads the trained model that the prepare step found, else the job's own files, else random
// weights, and any adapter. Returns their fingerprint.
std::string load_initial_weights(ModelState& state, const v1::RankStart& start, Groups& groups);

// The two halves of that for a model with adapters. A new adapter's fingerprint is empty.
std::string load_frozen_weights(ModelState& state, const v1::RankStart& start, Groups& groups);
std::string load_initial_adapter(ModelState& state, const v1::RankStart& start, Groups& groups);

// The folder of the model that the job uses. Empty for random weights.
fs::path model_folder(const v1::RankStart& start);

// Which model an evaluation or a generation uses: a folder or NAME@COMMIT.
std::string model_in_use(const v1::RankStart& start);
// The same in words.
std::string describe_model(const v1::RankStart& start);

}  // namespace tlcoord
