#include "worker/engine/train/run_report.h"

#include <cstring>

#include "common/base/text.h"
#include "common/output/output_folder.h"
#include "common/plan/settings.h"
#include "proto/errand.proto.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {

void describe_attempt_in_output(const Run& run, const Restored& restored) {
  const v1::Job& job = run.start.job();
  const int64_t done = restored.manifest ? restored.manifest->step : 0;
  std::vector<std::string> lines(run.start.log_lines().begin(), run.start.log_lines().end());
  const std::optional<RunRecord> earlier = read_run_record(job.output());
  if (done < job.train().steps()) {
    // While a model is there, the record is of what made that.
    if (!earlier || earlier->exported_step == 0) write_run_record(job.output(), run.record);
    write_job_file(job);
    std::vector<std::string> settings;
    for (const auto& [key, value] : run.record.settings) {
      if (key.starts_with("train.optimizer."))
        settings.push_back(key.substr(key.rfind('.') + 1) + " " + value);
    }
    lines.push_back(fmt::format("attempt {} trains from step {} to {} in {} under {}, with {}",
                                run.start.attempt().number(), done + 1, job.train().steps(),
                                precision_name(run.plan), Mesh::of(run.plan).to_string(),
                                join(settings, ", ")));
  } else if (!restored.manifest->settings.empty()) {
    write_job_file(job);
  }
  log_run(job.output(), run.start.preparation().claim(), lines);
}

DivergedError explain_divergence(const Run& run, const DivergedError& cause, int64_t first_bad_step) {
  const v1::Job& job = run.start.job();
  const v1::Optimizer& optimizer = job.train().optimizer();
  std::string rates = fmt::format("--set train.optimizer.lr={:g}", optimizer.lr() / 10);
  if (optimizer.min_lr() > 0)
    rates += fmt::format(" --set train.optimizer.min_lr={:g}", optimizer.min_lr() / 10);
  DivergedError error(
      "{}, and the weights are of no use from step {} on. To go on from before that at a lower rate, run or "
      "submit it again, as in: tlcoord run {} {}",
      cause.what(), first_bad_step, shell_word(job_file_in(job.output()).string()), rates);
  error.first_bad_step = first_bad_step;
  return error;
}

}  // namespace tlcoord
