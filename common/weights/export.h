#pragma once

#include "common/base/notify.h"
#include "common/weights/checkpoint.h"

namespace tlcoord {

bool holds_our_export(const fs::path& folder);

// Refuses a job's `model` folder if exporting these files would overwrite any that is not of an earlier
// export.
void require_free_for_export(const fs::path& folder, const ModelFiles& files);

// What becomes of a config or a tokenizer file that is there already, which the user may have edited. One
// that is replaced is kept as NAME.bak.
enum class OtherFiles { kReplace, kKeep };

// Writes a checkpoint's weights, config and tokenizer into `folder`, for Transformers to load. Each file is
// replaced whole, and other files stay. `before_commit` may throw to prevent it.
void update_model_folder(const fs::path& checkpoint, const fs::path& folder, OtherFiles other_files,
                         const std::function<void()>& before_commit);

// Writes a checkpoint's primary result into `folder`: the adapter of a LoRA run, and otherwise the model. It
// replaces an earlier export there. `before_commit` may throw to prevent it.
void export_result(const fs::path& checkpoint, const fs::path& folder,
                   const std::function<void()>& before_commit);

// `tlcoord export`. `source` is a checkpoint, or an output or checkpoints folder for its newest whole one.
// `destination` must be new or empty. Returns the checkpoint used.
fs::path export_checkpoint(const fs::path& source, const fs::path& destination, const Notify& notify);

}  // namespace tlcoord
