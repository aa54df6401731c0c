#pragma once

#include <compare>
#include <set>
#include <string>
#include <vector>

#include "common/base/files.h"

namespace tlcoord {

// A checkpoint's folder name. A later generation is newer whatever its step: it continues the best
// that came before it, and an earlier one that is still running has been superseded.
struct CheckpointName {
  int64_t generation = 0;
  int64_t step = 0;

  std::string to_string() const;  // "step-00000100-gen-2"
  std::string draft() const { return to_string() + ".partial"; }
  auto operator<=>(const CheckpointName&) const = default;
};

// The committed checkpoints in `folder`, newest first. One is committed once it has no draft beside it, which
// matters where folders cannot be renamed.
std::vector<CheckpointName> list_checkpoints(const fs::path& folder);

// Keeps `newest` and the `keep` - 1 before it that are not known to be `damaged`, and the newest whose step
// is below `first_bad_step`. It also keeps `best`. Removes other older checkpoints and drafts, and touches
// nothing newer.
void prune_checkpoints(const fs::path& folder, CheckpointName newest, int keep,
                       const std::set<CheckpointName>& damaged, int64_t first_bad_step = INT64_MAX,
                       CheckpointName best = {});

// Renames those from `first_bad_step` on to "<name>.diverged", so that no job resumes from them.
void set_diverged_checkpoints_aside(const fs::path& folder, int64_t first_bad_step);

// Removes what saves before `limit` left unfinished.
void remove_drafts(const fs::path& folder, CheckpointName limit);

}  // namespace tlcoord
