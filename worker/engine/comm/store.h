#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/time.h"

namespace tlcoord {

using KeyValues = std::map<std::string, std::string>;

// The write-once key-value store through which an attempt's ranks find each other.
class Store {
 public:
  virtual ~Store() = default;

  // Publishes `puts`, then waits for a value of every key in `wants`. Past `timeout` it throws a PeerError.
  virtual KeyValues exchange(const KeyValues& puts, const std::vector<std::string>& wants,
                             std::optional<Milliseconds> timeout) = 0;

  // Returns once all `size` ranks have called it with this name, however long that takes.
  void barrier(const std::string& name, int rank, int size);
};

}  // namespace tlcoord
