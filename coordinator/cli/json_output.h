#pragma once

#include <string>
#include <vector>

#include "proto/control.pb.h"

namespace tlcoord {

// What `--json` prints. Scripts rely on it: add fields, and change none.
std::string to_json(const v1::JobStatus& status);
std::string to_json(const std::vector<v1::JobStatus>& jobs);
std::string to_json(const v1::NodeList& nodes);

}  // namespace tlcoord
