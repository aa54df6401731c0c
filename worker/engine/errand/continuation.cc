#include "worker/engine/errand/continuation.h"

#include <set>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/output/output_folder.h"
#include "common/spec/names.h"
#include "common/spec/run_length.h"
#include "common/weights/lora_run.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/train.proto.h"
#include "worker/engine/train/learning_rate.h"
#include "worker/engine/train/metrics_file.h"

namespace tlcoord {
namespace {

struct Change {
  std::string key;
  std::string before;
  std::string now;
};

std::string value_of(const RunSettings& settings, const std::string& key) {
  return settings.contains(key) ? settings.at(key) : "none";
}

// The changed settings that a run is allowed to continue with. Checkpoints of early releases record no
// settings, so they show no changes.
std::vector<Change> changes_between(const RunRecord& saved, const RunRecord& given) {
  std::set<std::string> keys;
  for (const RunRecord* record : {&saved, &given}) {
    for (const auto& [key, value] : record->settings) keys.insert(key);
  }
  for (const char* of_files : {kTrainingDataKey, kValidationDataKey, kModelPathKey, kModelRevisionKey})
    keys.erase(of_files);
  std::erase_if(keys, is_lora_setting);  // those are part of the run's identity
  std::vector<Change> changes;
  for (const std::string& key : keys) {
    const Change change{key, value_of(saved.settings, key), value_of(given.settings, key)};
    if (!saved.settings.empty() && change.before != change.now) changes.push_back(change);
  }
  return changes;
}

std::vector<std::string> all_differences(const RunRecord& saved, const RunRecord& given, bool counts_steps) {
  std::vector<std::string> differences = identity_differences(saved, given, false);
  for (const auto& [key, before, now] : changes_between(saved, given)) {
    if (counts_steps || key != "train.steps")
      differences.push_back(fmt::format("{} {}, not {}", key, before, now));
  }
  return differences;
}

// Checkpoints of early releases record no optimizer settings, so compare with the learning rate in the run's
// metrics.
std::optional<Change> change_of_rate(const v1::Job& job, const EarlierRun& earlier) {
  if (!earlier.of_checkpoint.settings.empty()) return std::nullopt;
  const std::optional<StepMetrics> last = read_last_metrics(job.output());
  const double rate = last ? learning_rate(job.train().optimizer(), last->step) : 0;
  if (!last || rate == last->lr) return std::nullopt;
  return Change{fmt::format("train.optimizer.lr at step {}", last->step), fmt::format("{}", last->lr),
                fmt::format("{}", rate)};
}

void require_same_as_finished(const v1::Job& job, const RunRecord& saved, const RunRecord& given,
                              const EarlierRun& earlier) {
  std::vector<std::string> differences = all_differences(saved, given, false);
  if (const auto rate = change_of_rate(job, earlier))
    differences.push_back(fmt::format("{} {}, not {}", rate->key, rate->before, rate->now));
  if (const std::string stated = name_of(job.precision());
      job.precision() != v1::PRECISION_AUTO && stated != earlier.manifest.precision)
    differences.push_back(fmt::format("precision {}, not {}", earlier.manifest.precision, stated));
  // A finished run may have been validated after its last checkpoint.
  const RunSettings& measured =
      earlier.exported_step() == job.train().steps() ? earlier.of_folder->settings : saved.settings;
  if (measured.contains(kValidationDataKey) && given.settings.contains(kValidationDataKey) &&
      measured.at(kValidationDataKey) != given.settings.at(kValidationDataKey))
    differences.emplace_back("other data.validation ('task: evaluate' scores the model on this one)");
  if (differences.empty()) return;
  throw InputError(
      "{} already holds all {} steps, made with {}; choose another output, pass --fresh to start over, or "
      "raise {} to go on",
      job.output(), job.train().steps(), join(differences, ", and "), length_key(job.train()));
}

// Refuses a job whose remaining steps would all have a learning rate of 0.
void require_some_rate(const v1::Job& job, int64_t done) {
  const v1::Optimizer& optimizer = job.train().optimizer();
  if (optimizer.lr() == 0 || learning_rate(optimizer, done + 1) > 0) return;
  throw InputError(
      "every step from {} on would run at a learning rate of 0, since the schedule ends at step {}; raise "
      "train.optimizer.decay_steps or min_lr, or set its schedule to constant",
      done + 1, optimizer.decay_steps());
}

// With no state to resume from, the same job can only start over.
Continuation without_checkpoint(const v1::Job& job, const RunRecord& given, const EarlierRun& earlier) {
  require_some_rate(job, 0);
  if (!earlier.has_model && !earlier.has_metrics)
    return {.sets_earlier_aside = earlier.of_folder.has_value()};
  if (earlier.of_folder && earlier.of_folder->has_diverged && !earlier.has_model)
    return {.sets_earlier_aside = true};
  const std::vector<std::string> differences = earlier.of_folder
                                                   ? all_differences(*earlier.of_folder, given, true)
                                                   : std::vector<std::string>{"unknown settings"};
  if (differences.empty()) return {.sets_earlier_aside = true};
  throw InputError(
      "{} holds a run that has no checkpoint to resume from, and was made with {}; choose another output, or "
      "pass --fresh to start over",
      job.output(), join(differences, ", and "));
}

}  // namespace

std::optional<double> rate_of(const EarlierRun& earlier) {
  constexpr double kRateOfEarlyReleases = 3e-4;  // their checkpoints record no settings
  if (!earlier.has_checkpoint()) return std::nullopt;
  return parse_number(value_of(earlier.of_checkpoint.settings, "train.optimizer.lr"))
      .value_or(kRateOfEarlyReleases);
}

Continuation decide_continuation(const v1::Job& job, const RunRecord& given, const EarlierRun& earlier) {
  if (!earlier.has_checkpoint()) return without_checkpoint(job, given, earlier);
  const RunRecord& saved = earlier.of_checkpoint;
  const int64_t done = earlier.manifest.step;
  const int64_t steps = job.train().steps();
  const std::vector<std::string> differences =
      identity_differences(saved, given, job.train().continues_on_other_data());
  if (!differences.empty()) refuse_other_run(job.output(), differences);
  if (const int64_t furthest = std::max(done, earlier.exported_step()); furthest > steps) {
    throw InputError(
        "{} already holds step {}, past train.steps, {}; raise {}, choose another output, or pass "
        "--fresh",
        job.output(), furthest, steps, length_key(job.train()));
  }
  if (done == steps) {
    require_same_as_finished(job, saved, given, earlier);
    return {.is_finished = true};
  }
  // The newest checkpoints are gone, but the finished model is still there.
  if (earlier.exported_step() == steps) require_same_as_finished(job, *earlier.of_folder, given, earlier);

  std::vector<Change> changes = changes_between(saved, given);
  // A run that goes on unchanged may have stopped among the last steps of a decay to 0.
  if (!changes.empty() || (saved.settings.empty() && steps > job.train().optimizer().decay_steps()))
    require_some_rate(job, done);
  if (const auto rate = change_of_rate(job, earlier)) changes.push_back(*rate);
  Continuation continuation;
  for (const auto& [key, before, now] : changes)
    continuation.notices.push_back(
        fmt::format("{} changes from {} to {} after step {}", key, before, now, done));
  if (has_other_data(saved, given))
    continuation.notices.push_back(fmt::format("data.train changes after step {}", done));
  return continuation;
}

}  // namespace tlcoord
