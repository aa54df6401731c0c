#pragma once

#include <string>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "proto/job.proto.h"

namespace tlcoord {

// The keys of a training job's file, with every default spelt out, and without `env`. Reading them gives the
// job back.
OrderedJson job_document(const v1::Job& job);

std::string job_yaml(const v1::Job& job);

// For display: each dotted key that has an effect on a job of any task, with its value. `env` is left out.
std::vector<std::pair<std::string, std::string>> job_settings(const v1::Job& job);

}  // namespace tlcoord
