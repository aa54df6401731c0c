#pragma once

#include <string>
#include <vector>

#include "common/base/files.h"
#include "proto/job.pb.h"

namespace tlcoord {

// The files that the paths and globs under the job key `key` name, each glob's in byte order.
std::vector<fs::path> expand_data_paths(std::string_view key, const std::vector<std::string>& patterns);

// Resolves `auto`. Refuses a file that is plainly something else than it would be read as.
v1::DataFormat detect_format(const fs::path& path, v1::DataFormat stated, int vocabulary);

}  // namespace tlcoord
