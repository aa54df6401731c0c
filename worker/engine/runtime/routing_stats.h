#pragma once

#include <algorithm>

#include <numeric>
#include <span>

namespace tlcoord {

// How one step's tokens were routed. An expert's load is its tokens over an even share of its layer's.
struct RoutingStats {
  double aux_loss = 0;  // the mean over sequences and sparse layers, without its coefficient
  double max_expert_load = 0;
  double min_expert_load = 0;

  // `tokens` has each sparse layer's experts in turn. All layers get the same number.
  static RoutingStats of(double aux_loss, std::span<const float> tokens) {
    const double even_share =
        std::accumulate(tokens.begin(), tokens.end(), 0.0) / static_cast<double>(tokens.size());
    const auto [least, most] = std::ranges::minmax(tokens);
    return {aux_loss, most / even_share, least / even_share};
  }
};

}  // namespace tlcoord
