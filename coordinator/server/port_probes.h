#pragma once

#include <vector>

#include "coordinator/core/effects.h"

namespace tlcoord {

// Connects to all ports at once, and returns for each whether it refused. Silence is no refusal, and is
// waited for only briefly.
std::vector<bool> find_refusing_ports(const std::vector<PortProbe>& probes);

}  // namespace tlcoord
