#pragma once

#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/store.h"

namespace tlcoord {

// Shared memory for a group whose members are all among `ranks_of_node`, and `between_nodes` for any other.
Connect shared_memory_backend(const Endpoint& self, Store& store, Range ranks_of_node, Connect between_nodes);

}  // namespace tlcoord
