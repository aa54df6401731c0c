#pragma once

#include "common/base/time.h"
#include "worker/engine/comm/groups.h"
#include "worker/engine/comm/store.h"

namespace tlcoord {

struct GlooEndpoint {
  int rank = 0;
  std::string node;
  std::string address;  // an IP address of this node that its peers can reach
  Milliseconds timeout{};
};

// Makes Gloo communicators, which work on host memory. `store` must outlive the result.
Connect gloo_backend(const GlooEndpoint& self, Store& store);

}  // namespace tlcoord
