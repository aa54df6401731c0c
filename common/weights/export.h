#pragma once

#include <optional>

#include "common/base/notify.h"
#include "common/weights/checkpoint.h"
#include "common/weights/weight_files.h"

namespace tlcoord {

// Of a model or of an adapter.
bool holds_our_export(const fs::path& folder);

// Refuses a folder in a job's output if exporting these files would overwrite any that is not of an earlier
// export.
void require_free_for_export(const fs::path& folder, const ModelFiles& files);

// What becomes of a config or a tokenizer file that is there already, which the user may have edited. One
// that is replaced is kept as NAME.bak.
enum class OtherFiles { kReplace, kKeep };

struct ExportSettings {
  std::optional<DType> dtype{};  // of a model; none: the one in the checkpoint's config.json
  int64_t max_shard_bytes = kDefaultMaxShardBytes;
  fs::path base{};  // the model that a LoRA run froze; empty: where that run read it
  OtherFiles other_files = OtherFiles::kReplace;
  int threads = 1;
  std::function<void()> before_commit = [] {};  // may throw to prevent the export
  std::function<void()> on_progress = [] {};    // called for each part of a model's weights
};

// Both replace an earlier export in `folder` so that a kill leaves its weights or the new ones, and other
// files stay. A model's folder is for Transformers to load, and has a LoRA run's adapters merged into its
// weights.
void export_model(const fs::path& checkpoint, const fs::path& folder, const ExportSettings& settings);
// An adapter's folder is for PEFT to load. It has the tokenizer's files too.
void export_adapter(const fs::path& checkpoint, const fs::path& folder, const ExportSettings& settings);

// `tlcoord export`. `source` is a checkpoint, or an output or checkpoints folder for its newest whole one.
// `destination` must be new or empty, and `write` fills it from a checkpoint. Returns the checkpoint used.
fs::path export_checkpoint(const fs::path& source, const fs::path& destination,
                           const std::function<void(const fs::path& checkpoint)>& write,
                           const Notify& notify);

}  // namespace tlcoord
