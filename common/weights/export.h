#pragma once

#include "common/base/files.h"
#include "common/base/notify.h"

namespace tlcoord {

// Refuses a job's `model` folder if an export would overwrite a model that is not an earlier export.
void require_free_for_export(const fs::path& folder);

// Writes a checkpoint's weights, config and tokenizer into `folder`, for Transformers to load. Each file is
// replaced whole, and other files stay. `before_commit` may throw to prevent it.
void update_model_folder(const fs::path& checkpoint, const fs::path& folder,
                         const std::function<void()>& before_commit);

// `tlcoord export`. `source` is a checkpoint, or an output or checkpoints folder for its newest whole one.
// `destination` must be new or empty. Returns the checkpoint used.
fs::path export_checkpoint(const fs::path& source, const fs::path& destination, const Notify& notify);

}  // namespace tlcoord
