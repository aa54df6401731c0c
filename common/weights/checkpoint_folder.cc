#include "common/weights/checkpoint_folder.h"

#include <algorithm>
#include <functional>

#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

using Spelling = std::string (CheckpointName::*)() const;

std::vector<CheckpointName> list(const fs::path& folder, Spelling spelling) {
  std::vector<CheckpointName> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::vector<std::string> words = split(entry.path().stem().string(), '-');
    if (words.size() != 4) continue;
    const CheckpointName name{parse_integer(words[3]).value_or(0), parse_integer(words[1]).value_or(0)};
    if ((name.*spelling)() == entry.path().filename()) names.push_back(name);
  }
  if (error && error.value() != ENOENT && error.value() != ENOTDIR)
    throw FileError("list", folder, error.value());
  std::sort(names.begin(), names.end(), std::greater());
  return names;
}

}  // namespace

std::string CheckpointName::to_string() const { return fmt::format("step-{:08}-gen-{}", step, generation); }

std::vector<CheckpointName> list_checkpoints(const fs::path& folder) {
  return list(folder, &CheckpointName::to_string);
}

void prune_checkpoints(const fs::path& folder, CheckpointName newest, int keep,
                       const std::set<CheckpointName>& damaged) {
  int kept = 0;
  for (const CheckpointName name : list_checkpoints(folder)) {
    if (name > newest || (!damaged.contains(name) && ++kept <= keep)) continue;
    // Renamed first, so that a kill halfway leaves a draft and not a checkpoint with holes.
    rename_durably(folder / name.to_string(), folder / name.draft());
  }
  remove_drafts(folder, newest);
}

void remove_drafts(const fs::path& folder, CheckpointName limit) {
  for (const CheckpointName name : list(folder, &CheckpointName::draft)) {
    std::error_code left_for_next_time;
    if (name < limit) fs::remove_all(folder / name.draft(), left_for_next_time);
  }
}

}  // namespace tlcoord
