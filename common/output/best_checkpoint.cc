#include "common/output/best_checkpoint.h"

#include <algorithm>
#include <cmath>

namespace tlcoord {

int64_t in_billionths(double loss) { return std::llround(std::clamp(loss * 1e9, 1.0, 1e18)); }

std::optional<BestCheckpoint> find_best_checkpoint(const fs::path& checkpoints, const RunRecord& run) {
  if (!run.settings.contains(kValidationDataKey)) return std::nullopt;
  std::optional<BestCheckpoint> best;
  for (const CheckpointName name : list_checkpoints(checkpoints)) {
    try {
      const Manifest manifest = read_manifest(checkpoints / name.to_string());
      const int64_t loss = manifest.milestone.validation_loss_billionths;
      const auto data = manifest.settings.find(kValidationDataKey);
      if (loss == 0 || data == manifest.settings.end() || data->second != run.settings.at(kValidationDataKey))
        continue;
      if (!best || loss < best->loss_billionths) best = {name, loss};
    } catch (const DamagedCheckpoint&) {
      continue;
    }
  }
  return best;
}

}  // namespace tlcoord
