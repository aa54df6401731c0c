#pragma once

#include <vector>

#include "coordinator/core/effects.h"

namespace tlcoord {

// Connects to all ports at once, and waits only briefly for an answer.
std::vector<PortState> probe_all(const std::vector<PortProbe>& probes);

}  // namespace tlcoord
