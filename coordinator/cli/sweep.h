#pragma once

#include <vector>

#include "common/spec/job_file.h"
#include "coordinator/cli/commands.h"

namespace tlcoord {

// The jobs that JOB.yaml, --set, --fresh and --sweep describe: one for each combination of the swept values,
// with the last --sweep varying fastest. Each has its values in its name and its output.
std::vector<JobFile> load_sweep(const Arguments& arguments);

}  // namespace tlcoord
