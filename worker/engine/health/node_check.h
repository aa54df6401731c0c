#pragma once

#include "common/base/notify.h"
#include "proto/check.proto.h"

namespace tlcoord {

// A node's health check. Call it while the process has one thread and has not used CUDA, since it forks.
v1::CheckResult check_node(const v1::CheckOrders& orders, const Notify& on_progress);

}  // namespace tlcoord
