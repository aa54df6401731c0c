#pragma once

// How the commands that look at a job's files themselves find its model. Only an export downloads weights.

#include <string>

#include "common/output/run_record.h"

namespace tlcoord {

struct LocalModel {
  EarlierRun earlier;
  v1::Job settled;  // as with_model_from gives it
};

// Faults of the output folder are left for the prepare step to report. For a model.name, `job` gets the
// commit and its files, so that the prepare step takes the same. With LoRA it gets what settle_weights finds.
LocalModel find_local_model(v1::Job& job);

// The folder with the tokenizer of a model on the Hub.
fs::path fetch_tokenizer(const std::string& name);

// The folder with the base model of a LoRA checkpoint, if that is on the Hub. Otherwise empty.
fs::path fetch_frozen_base(const fs::path& checkpoint);

}  // namespace tlcoord
