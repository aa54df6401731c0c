#pragma once

#include "proto/session.proto.h"
#include "worker/channel/rank_channel.h"

namespace tlcoord {

// Runs the command of `tlcoord exec`, and relays its input and output. Returns its exit status as a shell
// would give it. Nothing that it starts outlives the session.
int run_exec_session(const v1::ExecOrders& orders, RankChannel& worker);

}  // namespace tlcoord
