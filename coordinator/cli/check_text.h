#pragma once

#include <string>

#include "proto/control.proto.h"

namespace tlcoord {

// What `tlcoord check` prints: a row for each node, and then the findings.
std::string checks_to_text(const v1::NodeList& results);
bool have_all_passed(const v1::NodeList& results);

}  // namespace tlcoord
