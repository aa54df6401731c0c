#include "common/weights/checkpoint_folder.h"

#include <algorithm>
#include <functional>

#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

using Spelling = std::string (CheckpointName::*)() const;

// Newest first.
std::vector<CheckpointName> names_among(const std::vector<std::string>& entries, Spelling spelling) {
  std::vector<CheckpointName> names;
  for (const std::string& entry : entries) {
    const std::vector<std::string> words = split(fs::path(entry).stem().string(), '-');
    if (words.size() != 4) continue;
    const CheckpointName name{parse_integer(words[3]).value_or(0), parse_integer(words[1]).value_or(0)};
    if ((name.*spelling)() == entry) names.push_back(name);
  }
  std::sort(names.begin(), names.end(), std::greater());
  return names;
}

// In one step, so that a kill while it is being removed leaves a draft and not a checkpoint with holes.
void uncommit(const fs::path& folder, CheckpointName name) {
  if (!try_rename_folder(folder / name.to_string(), folder / name.draft()))
    make_folders(folder / name.draft());
}

}  // namespace

std::string CheckpointName::to_string() const { return fmt::format("step-{:08}-gen-{}", step, generation); }

std::vector<CheckpointName> list_checkpoints(const fs::path& folder) {
  const std::vector<std::string> entries = list_folder(folder);
  std::vector<CheckpointName> names = names_among(entries, &CheckpointName::to_string);
  std::erase_if(names,
                [&](CheckpointName name) { return std::ranges::binary_search(entries, name.draft()); });
  return names;
}

void prune_checkpoints(const fs::path& folder, CheckpointName newest, int keep,
                       const std::set<CheckpointName>& damaged, int64_t first_bad_step, CheckpointName best) {
  int kept = 0;
  bool has_good = false;
  for (const CheckpointName name : list_checkpoints(folder)) {
    if (name > newest) continue;
    if (damaged.contains(name) ||
        (kept >= keep && name != best && (has_good || name.step >= first_bad_step))) {
      uncommit(folder, name);
      continue;
    }
    ++kept;
    has_good |= name.step < first_bad_step;
  }
  remove_drafts(folder, newest);
}

void set_diverged_checkpoints_aside(const fs::path& folder, int64_t first_bad_step) {
  for (const CheckpointName name : list_checkpoints(folder)) {
    if (name.step >= first_bad_step)
      move_folder(folder / name.to_string(), folder / (name.to_string() + ".diverged"));
  }
}

void remove_drafts(const fs::path& folder, CheckpointName limit) {
  for (const CheckpointName name : names_among(list_folder(folder), &CheckpointName::draft)) {
    if (name >= limit) continue;
    std::error_code left_for_next_time;
    fs::remove_all(folder / name.to_string(), left_for_next_time);
    if (!left_for_next_time) fs::remove_all(folder / name.draft(), left_for_next_time);
  }
}

}  // namespace tlcoord
