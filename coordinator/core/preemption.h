#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "coordinator/core/cluster_view.h"
#include "coordinator/core/queue.h"

namespace tlcoord {

// Which running jobs make room for a waiting job.

// Where the waiting job would go if those jobs gave up ranks. Empty if it would not fit.
using TryPlacement = std::function<std::vector<v1::Allocation>(const Releases&)>;

// The largest size, of those that the job can run at, that needs at most `gpus`. 0 if there is none.
int largest_size_within(const v1::Job& job, int gpus);

// Shrinks elastic jobs if that is enough, and otherwise also stops as few jobs as it can. Among equally few
// it takes those of the lowest standing, then the smallest, then the youngest. Returns none if nothing would
// make room.
//
// Only a restartable job of a lower standing is stopped. An elastic job of any standing also gives up what it
// holds beyond its owner's quota.
//
// Finding the fewest is a hard problem, so after a greedy choice it improves that within `most_trials`
// placements.
Releases choose_victims(const RankedJob& waiting, const std::vector<RankedJob>& running,
                        const TryPlacement& try_placement, int most_trials);

}  // namespace tlcoord
