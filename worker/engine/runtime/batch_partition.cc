#include "worker/engine/runtime/batch_partition.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <tuple>

#include "proto/plan.proto.h"

namespace tlcoord {

BatchPartition BatchPartition::evenly(int64_t samples, const v1::Plan& plan) {
  BatchPartition partition{.micro_batch_size = plan.micro_batch_size()};
  for (int replica = 0; replica < plan.dp(); ++replica)
    partition.shares.push_back(static_cast<int>(even_share(samples, plan.dp(), replica).size()));
  return partition;
}

std::vector<int64_t> BatchPartition::samples_of(int replica, const std::vector<int64_t>& tokens) const {
  std::vector<int64_t> order(tokens.size());
  std::iota(order.begin(), order.end(), 0);
  if (std::ranges::adjacent_find(tokens, std::not_equal_to<>()) == tokens.end()) {
    const auto first = order.begin() + std::accumulate(shares.begin(), shares.begin() + replica, int64_t{0});
    return {first, first + shares[replica]};
  }
  // The longest sample goes to the replica with the least load for its share, and so on. So each replica that
  // has a share gets a sample before any gets a second.
  std::ranges::stable_sort(order, std::greater<>(), [&](int64_t index) { return tokens[index]; });
  using Load = std::tuple<double, int, int>;  // then the larger share first, then the replica
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int each = 0; each < std::ssize(shares); ++each) {
    if (shares[each] > 0) loads.emplace(0, -shares[each], each);
  }
  std::vector<int64_t> own;
  for (const int64_t index : order) {
    const auto [load, precedence, taker] = loads.top();
    loads.pop();
    loads.emplace(load + static_cast<double>(tokens[index]) / shares[taker], precedence, taker);
    if (taker == replica) own.push_back(index);
  }
  return own;
}

}  // namespace tlcoord
