#pragma once

#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/store.h"

namespace tlcoord {

// Makes communicators of the library at `path`, which work on host memory. `store` must outlive the result.
Connect plug_in_backend(const std::string& path, const Endpoint& self, Store& store);

}  // namespace tlcoord
