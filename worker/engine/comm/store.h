#pragma once

#include <map>
#include <string>
#include <vector>

namespace tlcoord {

using KeyValues = std::map<std::string, std::string>;

// The write-once key-value store through which an attempt's ranks find each other.
class Store {
 public:
  virtual ~Store() = default;

  // Publishes `puts`, then waits for a value of every key in `wants`. It has no deadline: if a peer
  // dies, the attempt ends.
  virtual KeyValues exchange(const KeyValues& puts, const std::vector<std::string>& wants) = 0;

  // Returns once all `size` ranks have called it with this name.
  void barrier(const std::string& name, int rank, int size);
};

}  // namespace tlcoord
