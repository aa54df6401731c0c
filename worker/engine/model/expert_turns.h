#pragma once

#include <span>
#include <vector>

#include "worker/engine/device/expert_kernels.h"

namespace tlcoord {

// One rank's part in one turn of an expert group. A rank *hosts* the rows that are routed to its experts.
struct ExpertTurn {
  // Rows that one rank routes to one expert, or as many of them as fit in the turn.
  struct Run {
    int member = 0;  // of the expert group, at the other end
    Range rows;
  };
  std::vector<Run> own;            // among this rank's routed rows
  std::vector<Run> hosted;         // in the turn's buffers
  std::vector<ExpertRows> groups;  // those same rows, by this rank's experts

  int64_t hosted_rows() const { return hosted.empty() ? 0 : hosted.back().rows.end; }
};

// `counts` has the rows that each of `members` ranks routes to each expert. A rank hosts its rows by expert
// and then by sender, at most `capacity` in a turn. All members get the same number of turns.
std::vector<ExpertTurn> plan_turns(std::span<const int32_t> counts, int members, int rank, int64_t capacity);

}  // namespace tlcoord
