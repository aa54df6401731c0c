#pragma once

#include "common/base/gpus.h"
#include "common/rpc/access_file.h"
#include "proto/control.proto.h"
#include "worker/daemon/daemon.h"

namespace tlcoord {

// Where this node's ranks listen: --advertise, else the address on the route to the coordinator.
std::string choose_address(const DaemonOptions& options, const Access& access);

// What the worker offers. It also gives the state folder its identity, at first use.
v1::NodeInfo describe_node(const DaemonOptions& options, const std::string& address, int snapshot_port,
                           const GpuSurvey& survey);

}  // namespace tlcoord
