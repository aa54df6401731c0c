#pragma once

#include <string>
#include <vector>

#include "common/base/json.h"
#include "proto/control.proto.h"

namespace tlcoord {

// What `--json` prints. Scripts rely on it: add fields, and change none.
OrderedJson json_of(const v1::JobStatus& status);
OrderedJson json_of(const v1::NodeList& nodes);

std::string to_json(const v1::JobStatus& status);
std::string to_json(const v1::StackReport& report);
std::string to_json(const std::vector<v1::JobStatus>& jobs);
std::string to_json(const v1::NodeList& nodes);
std::string checks_to_json(const v1::NodeList& nodes);

}  // namespace tlcoord
