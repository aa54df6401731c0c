#pragma once

#include "common/base/files.h"

namespace tlcoord {

// Writes a checkpoint's weights, config and tokenizer into the existing `folder`, for Transformers to load.
void write_model_folder(const fs::path& checkpoint, const fs::path& folder);

// `tlcoord export`. `source` is a checkpoint, or an output or checkpoints folder for its newest.
// `destination` must be new or empty, and appears whole or not at all. Returns the checkpoint used.
fs::path export_checkpoint(const fs::path& source, const fs::path& destination);

}  // namespace tlcoord
