#pragma once

#include <optional>

#include "common/output/run_record.h"
#include "common/weights/checkpoint_folder.h"

namespace tlcoord {

// A validation loss as manifests store it: a whole number above 0.
int64_t in_billionths(double loss);

struct BestCheckpoint {
  CheckpointName name;
  int64_t loss_billionths = 0;
};

// Adds a validation loss to the manifest of the newest checkpoint, if that is of `step`. It is for a step
// that was saved before it was validated.
void add_validation_loss(const fs::path& checkpoints, int64_t step, double loss, const RunRecord& run);

// The checkpoint with the lowest loss on the validation data of `run`, if any was validated on that.
std::optional<BestCheckpoint> find_best_checkpoint(const fs::path& checkpoints, const RunRecord& run);

}  // namespace tlcoord
