#pragma once

#include "common/base/files.h"
#include "common/base/notify.h"
#include "common/weights/manifest.h"
#include "proto/forward.h"

// Which files a job's weights come from, and what those files say about the model. In all of these, `stated`
// has the user's own model.path, and `trained` is the folder that find_trained_model gave.
namespace tlcoord {

struct WeightFolders {
  fs::path base;     // a Hugging Face folder, or a checkpoint of a whole model. Empty: random weights
  fs::path adapter;  // PEFT's folder, or a checkpoint of a LoRA run. Empty: none, or a new one
};

WeightFolders find_weights(const v1::Job& stated, const fs::path& trained);

// Gives `job`, which comes from with_model_from, the type of the stored weights and any saved adapter's
// `lora` section. Refuses an adapter that does not fit the model, or that the job's own `lora` section
// contradicts.
void settle_weights(const v1::Job& stated, const fs::path& trained, v1::Job& job, const Notify& notify);

// Adds what identifies a LoRA run to its settings. `job` is settled.
void record_adapters(const v1::Job& job, RunSettings& settings);

}  // namespace tlcoord
