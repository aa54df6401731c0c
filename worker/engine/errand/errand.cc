#include "worker/engine/errand/errand.h"

#include <unistd.h>

#include <cstdlib>

#include "common/base/text.h"
#include "common/spec/task.h"
#include "proto/job.proto.h"
#include "worker/engine/health/node_check.h"

namespace tlcoord {
namespace {

constexpr double kSecondsBetweenReports = 0.1;
constexpr int kNiceness = 10;  // it holds no slots, so ranks go first

v1::ErrandResult::Outcome classify(const std::exception& error, const v1::Errand& errand) {
  if (dynamic_cast<const JobError*>(&error) != nullptr) return v1::ErrandResult::BAD_JOB;
  if (const auto* file = dynamic_cast<const FileError*>(&error)) {
    if (errand.has_save() && is_within(file->path(), errand.job().output()) &&
        (!file->is_read() || file->may_pass()))
      return v1::ErrandResult::STORAGE;
    if (file->may_pass()) return v1::ErrandResult::CRASHED;
  }
  return dynamic_cast<const InputError*>(&error) != nullptr ? v1::ErrandResult::BAD_INPUT
                                                            : v1::ErrandResult::CRASHED;
}

}  // namespace

ExitStatus run_errand(const v1::Errand& errand, RankChannel& worker) {
  if (!errand.has_save()) std::ignore = nice(kNiceness);
  if (errand.has_prepare()) {
    // Python helpers get the job's variables here, as they do under a rank.
    for (const auto& variable : errand.job().env())
      setenv(variable.first.c_str(), variable.second.c_str(), 1);
  }
  std::mutex mutex;
  Time reported_at;
  const auto on_progress = [&](const std::string& activity) {
    const std::lock_guard lock(mutex);
    if (seconds_since(reported_at) < kSecondsBetweenReports) return;
    reported_at = Clock::now();
    v1::FromRank message;
    message.mutable_errand()->set_activity(one_line(activity));
    worker.send(message);
  };
  const auto on_config = [&](const std::string& config_json) {
    v1::FromRank message;
    message.mutable_errand()->set_config_json(config_json);
    worker.send(message);
  };

  v1::FromRank last;
  v1::ErrandResult& result = *last.mutable_errand()->mutable_result();
  try {
    if (errand.has_prepare()) {
      *result.mutable_preparation() = prepare_job(errand, on_config, on_progress);
    } else if (errand.has_check()) {
      *result.mutable_check() = check_node(errand.check(), on_progress);
    } else if (task_of(errand.job()).runs_user_program) {
      save_program_state(errand, on_progress, result);
    } else {
      save_job(errand, on_progress, result);
    }
    result.set_outcome(v1::ErrandResult::DONE);
  } catch (const std::exception& error) {
    result.set_outcome(classify(error, errand));
    result.set_error(one_line(error.what()));
    if (const auto* of_job = dynamic_cast<const JobError*>(&error)) result.set_error_key(of_job->key());
  }
  worker.send(last);
  return kExitOk;
}

}  // namespace tlcoord
