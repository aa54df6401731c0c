#pragma once

#include "common/base/process.h"

namespace tlcoord {

// Has gRPC look names up as every other program does, through NSS, and not with c-ares. It offers only a
// variable for that, so call this before any thread starts.
void use_system_resolver();

// Takes that variable out of an environment for a job, unless the user had set it.
void forget_resolver_choice(Environment& environment);

}  // namespace tlcoord
