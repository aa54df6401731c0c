#pragma once

#include "worker/engine/comm/communicator.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

// The same group, with no call or message of over `most_bytes` for a member.
std::unique_ptr<Communicator> in_chunks(std::unique_ptr<Communicator> group, int64_t most_bytes);

// A group that spans nodes, by its parts.
struct Levels {
  std::unique_ptr<Communicator> within;  // the members on this node
  std::unique_ptr<Communicator> across;  // those with the same place on theirs
  bool is_even = false;                  // every node has as many
};

// The same group, whose all-reduces of `least_bytes` or more go within nodes and then across them.
std::unique_ptr<Communicator> by_levels(std::unique_ptr<Communicator> group, Levels levels,
                                        int64_t least_bytes);

// A group that works on host memory, for a device that has its own. Every call waits for the device.
std::unique_ptr<Communicator> through_host(std::unique_ptr<Communicator> group, Device& device);

}  // namespace tlcoord
