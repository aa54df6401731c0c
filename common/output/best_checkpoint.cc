#include "common/output/best_checkpoint.h"

#include <algorithm>
#include <cmath>

namespace tlcoord {

int64_t in_billionths(double loss) { return std::llround(std::clamp(loss * 1e9, 1.0, 1e18)); }

void add_validation_loss(const fs::path& checkpoints, int64_t step, double loss, const RunRecord& run) {
  const std::vector<CheckpointName> names = list_checkpoints(checkpoints);
  if (names.empty() || names.front().step != step) return;
  const fs::path checkpoint = checkpoints / names.front().to_string();
  Manifest manifest = read_manifest(checkpoint);
  // Without settings it is of an early release, and must go on showing that.
  if (manifest.settings.empty()) return;
  manifest.milestone.validation_loss_billionths = in_billionths(loss);
  manifest.settings[kValidationDataKey] = run.settings.at(kValidationDataKey);
  write_file_atomically(checkpoint / "manifest.json", to_text(manifest));
}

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
