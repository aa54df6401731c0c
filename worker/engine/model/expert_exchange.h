#pragma once

#include <array>
#include <functional>
#include <vector>

#include "worker/engine/model/block.h"
#include "worker/engine/model/expert_turns.h"

namespace tlcoord {

// A tensor with a row for each routed row, and the two buffers that turns alternate between on the ranks that
// host those rows.
struct RoutedTensor {
  Tensor own;
  std::array<Tensor, 2> hosted;
};

// The all-to-alls of expert parallelism. For each turn it sends rows of `inputs` to their experts' ranks,
// calls `compute` with the turn's index if this rank hosts any, and returns the rows of `results`. While a
// turn is computed, the next one's inputs and the last one's results are in transit.
void run_in_turns(const Frame& frame, const std::vector<ExpertTurn>& turns,
                  const std::vector<RoutedTensor>& inputs, const std::vector<RoutedTensor>& results,
                  const std::function<void(size_t)>& compute);

}  // namespace tlcoord
