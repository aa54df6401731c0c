#pragma once

#include <algorithm>

#include "common/output/output_folder.h"
#include "common/spec/job_check.h"
#include "common/spec/job_file.h"
#include "coordinator/cli/commands.h"

namespace tlcoord {

// The job that JOB.yaml, --set and --fresh describe.
inline JobFile load_job(const Arguments& arguments) {
  JobFile file = load_job_file(arguments.job_file, arguments.overrides);
  if (std::ranges::none_of(arguments.overrides,
                           [](const std::string& each) { return each.starts_with("output="); }))
    refuse_moved_job_file(arguments.job_file, file.job.output());
  if (arguments.fresh) start_over(file.job);
  return file;
}

}  // namespace tlcoord
