#include "worker/engine/model/expert_turns.h"

#include <algorithm>

namespace tlcoord {
namespace {

void add_hosted(int sender, int64_t expert, int64_t count, ExpertTurn& turn) {
  const Range rows{turn.hosted_rows(), turn.hosted_rows() + count};
  turn.hosted.push_back({sender, rows});
  if (turn.groups.empty() || turn.groups.back().expert != expert) turn.groups.push_back({expert, rows});
  turn.groups.back().rows.end = rows.end;
}

}  // namespace

std::vector<ExpertTurn> plan_turns(std::span<const int32_t> counts, int members, int rank, int64_t capacity) {
  const int64_t experts = std::ssize(counts) / members;
  const int64_t per_host = experts / members;
  std::vector<ExpertTurn> turns;
  std::vector<int64_t> hosted(members);  // rows so far, by host
  int64_t sent = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const auto host = static_cast<int>(expert / per_host);
    for (int sender = 0; sender < members; ++sender) {
      for (int64_t left = counts[sender * experts + expert]; left > 0;) {
        const int64_t count = std::min(left, capacity - hosted[host] % capacity);
        const auto index = static_cast<size_t>(hosted[host] / capacity);
        if (index == turns.size()) turns.emplace_back();
        if (sender == rank) {
          turns[index].own.push_back({host, {sent, sent + count}});
          sent += count;
        }
        if (host == rank) add_hosted(sender, expert % per_host, count, turns[index]);
        hosted[host] += count;
        left -= count;
      }
    }
  }
  return turns;
}

}  // namespace tlcoord
