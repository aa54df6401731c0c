#pragma once

#include "common/base/files.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/store.h"

namespace tlcoord {

// What a rank shares with another on its node. Neither has a name in any file system, so a killed rank leaves
// nothing.
struct Neighbour {
  Descriptor socket;
  Descriptor memory;
};

// By place in the group, whose members all call it. The caller's own is empty.
std::vector<Neighbour> meet_neighbours(const Endpoint& self, Store& store, const std::string& name,
                                       const std::vector<int>& members, int64_t shared_bytes);

}  // namespace tlcoord
