#include "worker/engine/comm/store.h"

#include <fmt/core.h>

namespace tlcoord {

void Store::barrier(const std::string& name, int rank, int size) {
  const auto key_of = [&](int member) { return fmt::format("{}/{}", name, member); };
  if (rank > 0) {
    exchange({{key_of(rank), ""}}, {key_of(0)}, std::nullopt);
    return;
  }
  std::vector<std::string> others;
  for (int member = 1; member < size; ++member) others.push_back(key_of(member));
  exchange({}, others, std::nullopt);
  exchange({{key_of(0), ""}}, {}, std::nullopt);
}

}  // namespace tlcoord
