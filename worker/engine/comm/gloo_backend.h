#pragma once

#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/store.h"

namespace tlcoord {

// Makes Gloo communicators, which work on host memory. `store` must outlive the result.
Connect gloo_backend(const Endpoint& self, Store& store);

}  // namespace tlcoord
