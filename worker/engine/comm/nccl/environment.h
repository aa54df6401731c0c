#pragma once

// What NCCL needs of the machine and the process that it runs in.

#include "worker/engine/comm/communicator.h"

namespace tlcoord::cuda {

// Sets the variables that NCCL reads. Call it before any thread starts.
void configure_nccl(const Endpoint& self);

// The version of the library that was loaded, such as "2.28.9". Refuses one that is too old.
std::string checked_nccl_version(const Endpoint& self);

// Equal for two ranks that NCCL takes to be on one host, and so connects without the network.
std::string nccl_host_id();

// Whether this process has an InfiniBand, RoCE or EFA device open. Once a communicator has started, that
// tells if NCCL uses RDMA or has fallen back to sockets, which it does silently.
bool has_rdma_device_open();

}  // namespace tlcoord::cuda
