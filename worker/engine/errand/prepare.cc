// The prepare step: all that touches the user's files before the first attempt. It changes nothing of an
// earlier run until it knows that the job can run.

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/model/model_config.h"
#include "common/output/claims.h"
#include "common/output/hub_model.h"
#include "common/output/job_data.h"
#include "common/output/job_weights.h"
#include "common/output/model_files.h"
#include "common/output/output_folder.h"
#include "common/output/prepared_files.h"
#include "common/output/prepared_prompts.h"
#include "common/output/rehearsal.h"
#include "common/spec/job_check.h"
#include "common/spec/job_model.h"
#include "common/spec/range_check.h"
#include "common/spec/run_length.h"
#include "common/weights/export.h"
#include "common/weights/hugging_face.h"
#include "proto/job/data.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/lora.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/monitoring.proto.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/train.proto.h"
#include "worker/engine/errand/continuation.h"
#include "worker/engine/errand/errand.h"
#include "worker/engine/errand/sizes.h"

namespace tlcoord {
namespace {

class Preparer {
 public:
  Preparer(const v1::Errand& errand, const Notify& on_progress)
      : errand_(errand), stated_(errand.job()), output_(stated_.output()), on_progress_(on_progress) {}

  v1::Preparation run(const Notify& on_config) {
    on_progress_("looking at " + (stated_.model().path().empty()
                                      ? output_.string()
                                      : stated_.model().path() + " and " + output_.string()));
    if (!stated_.is_fresh() || !task_of(stated_).trains) earlier_ = find_earlier_run(output_);
    if (!stated_.model().name().empty()) fetch_model(on_config);
    trained_ = find_trained_model(stated_, earlier_);
    job_ = with_chat_date(with_model_from(stated_, trained_.folder), earlier_);
    model_ = parse_model_config(job_.model()).architecture;
    on_config(job_.model().config_json());
    result_.set_config_json(job_.model().config_json());
    settle_adapters();
    require_idle(output_, errand_.id());
    if (task_of(job_).trains) {
      prepare_training();
    } else {
      prepare_inference();
    }
    return result_;
  }

 private:
  void notify(const std::string& notice) { result_.add_notices(one_line(notice)); }
  Notify notifier() { return std::bind_front(&Preparer::notify, this); }

  // The weights come last, so that a model that cannot run costs no long download.
  void fetch_model(const Notify& on_config) {
    const HubCache cache(stated_, on_progress_);
    find_hub_model(stated_, earlier_, cache, notifier());
    v1::ModelSource& settled = *result_.mutable_settled()->mutable_model();
    settled.set_commit(stated_.model().commit());
    if (errand_.job().model().files().empty()) *settled.mutable_files() = stated_.model().files();
    if (stated_.model().files().empty()) return;
    const v1::ModelSource model = with_model_from(stated_, {}).model();
    parse_model_config(model);
    if (task_of(stated_).trains) on_config(model.config_json());  // other tasks may take a trained model's
    cache.download(model, HubCache::Files::kAll);
  }

  // The plan of a model with adapters depends on the files of its weights.
  void settle_adapters() {
    settle_weights(stated_, trained_.folder, job_, notifier());
    if (!job_.has_lora()) return;
    *result_.mutable_settled()->mutable_lora() = job_.lora();
    result_.mutable_settled()->mutable_model()->set_stored_dtype(job_.model().stored_dtype());
  }

  void prepare_inference() {
    result_.set_model_path(trained_.folder);
    result_.set_trained_steps(trained_.step);
    result_.set_sequence_length(job_.data().sequence_length());
    if (task_of(job_).reads_datasets) {
      require_ours(output_, kEvaluationName);
      const JobData data(job_, output_ / "cache", notifier(), on_progress_);
      const v1::Inputs inputs = data.admit();
      result_.set_sequence_length(data.sequence_length(earlier_));
      const Datasets datasets = open_samples(data, inputs);
      if (!trained_.folder.empty() && splits_otherwise(split_fingerprint(datasets))) {
        throw JobError("data.validation_split",
                       "this split is not the one that the run in {} held out, so it has samples that were "
                       "trained on; restore data and train.seed as in its job.yaml, or give data.validation",
                       output_.string());
      }
      result_.set_inputs_checksum(write_prepared_files(job_, inputs, tokenizer_files_of(job_)));
    } else {
      prepare_prompts(job_, result_, notifier(), on_progress_);
    }
    if (job_.is_fresh()) move_earlier_aside();
  }

  void prepare_training() {
    for (const char* name : {kModelName, kBestName}) {
      if (std::error_code missing; fs::equivalent(output_ / name, stated_.model().path(), missing))
        throw InputError("the export would overwrite model.path, {}; choose another output",
                         stated_.model().path());
    }
    if (const std::string& adapter = stated_.model().adapter();
        !adapter.empty() && is_job_output(fs::weakly_canonical(output_), fs::weakly_canonical(adapter)))
      throw InputError("model.adapter, {}, is of the run in this output; choose another output", adapter);
    require_ours(output_, kMetricsName);
    if (job_.monitoring().first_traced_step() != 0) require_ours(output_, kTraceName);
    on_progress_("rehearsing a save in " + output_.string());
    rehearse_saving(output_);
    const std::string initial_weights = fingerprint_initial_weights();

    const JobData data(job_, output_ / "cache", notifier(), on_progress_);
    v1::Inputs inputs = data.admit();
    result_.set_sequence_length(data.sequence_length(earlier_));
    const Datasets datasets = open_samples(data, inputs);
    settle_schedule(datasets.training->count());
    RunRecord record = describe_run(inputs, data.cache(), datasets);
    const std::optional<std::string> split = split_fingerprint(datasets);
    if (split) record.settings[kValidationDataKey] = *split;
    record.identity.initial_weights = initial_weights;
    inputs.set_run_json(to_text(record));
    ModelFiles files = trained_.folder.empty()
                           ? collect_model_files(job_, data.teacher(), data.end_of_turn(inputs.training()))
                           : CheckpointReader(trained_.folder).model_files();
    files["config.json"] = with_dtype_in_config(files["config.json"], export_dtype(job_));

    const Continuation continuation = decide_continuation(stated_, record, earlier_);
    for (const std::string& notice : continuation.notices) notify(notice);
    if (earlier_.has_checkpoint() && splits_otherwise(split))
      notify(
          "warning: data.validation_split now holds out other samples, and the run may have trained on them");
    if (exports_model(job_)) require_free_for_export(output_ / kModelName, files);
    if (job_.has_lora()) require_free_for_export(output_ / kAdapterName, files);
    if (!datasets.validation.empty()) require_free_for_export(output_ / kBestName, files);
    if (!continuation.is_finished) check_free_space();

    take_ownership(output_, errand_.id(), errand_.prepare().claim());
    if (job_.is_fresh() || continuation.sets_earlier_aside) move_earlier_aside();
    remove_unfinished_files(output_ / "cache");
    result_.set_claim(errand_.prepare().claim());
    result_.set_trained_steps(earlier_.manifest.step);
    result_.set_inputs_checksum(write_prepared_files(job_, inputs, files));
  }

  std::string fingerprint_initial_weights() const {
    if (!trained_.folder.empty()) return earlier_.manifest.identity.initial_weights;
    if (job_.model().path().empty()) return "";
    on_progress_("reading " + job_.model().path());
    return to_hex(PretrainedWeights(job_.model().path(), model_).fingerprint());
  }

  Datasets open_samples(const JobData& data, const v1::Inputs& inputs) {
    if (data.has_any_examples()) result_.mutable_settled()->mutable_data()->set_has_examples(true);
    if (data.end_of_turn(inputs.training()) || data.end_of_turn(inputs.validation()))
      result_.mutable_settled()->mutable_data()->set_chat_date(job_.data().chat_date());
    return open_datasets(job_, inputs, data.cache(), result_.sequence_length(), notifier());
  }

  // Of the samples that data.validation_split holds out, if the job has that key. It reads much of the data.
  std::optional<std::string> split_fingerprint(const Datasets& datasets) const {
    if (job_.data().validation_split() == 0) return std::nullopt;
    return to_hex(datasets.validation.at(0).samples->fingerprint());
  }

  // Whether the job holds out other samples of data.train than the run in its output did.
  bool splits_otherwise(const std::optional<std::string>& split) const {
    if (!split) return false;
    const RunSettings settings = earlier_.has_checkpoint()
                                     ? earlier_.of_checkpoint.settings
                                     : earlier_.of_folder.value_or(RunRecord()).settings;
    return !settings.contains(kValidationDataKey) || settings.at(kValidationDataKey) != *split;
  }

  // The steps of the job's epochs, and the learning rate of a resumed run.
  void settle_schedule(int64_t samples) {
    v1::Train train = job_.train();
    if (train.epochs() > 0) {
      const int64_t steps = steps_of_epochs(train, samples);
      if (steps > kMaxSteps)
        throw JobError("train.epochs", "train.epochs makes {} steps, and the limit is {}; lower it", steps,
                       kMaxSteps);
      settle_steps(steps, train);
      notify(fmt::format("{} epoch{} of {} in batches of {}: {}", train.epochs(),
                         train.epochs() == 1 ? "" : "s", count_of(samples, "sample"),
                         train.global_batch_size(), count_of(steps, "step")));
      if (samples < train.global_batch_size())
        notify(
            "warning: each batch repeats samples, since there are fewer than train.global_batch_size; lower "
            "that");
    }
    if (const int64_t warmup = train.optimizer().warmup_steps();
        train.epochs() > 0 && warmup > train.steps()) {
      notify(
          fmt::format("warning: the run ends before its {} warmup steps do, so it never reaches its learning "
                      "rate; give train.optimizer.warmup_steps a percentage, such as 3%",
                      warmup));
    }
    if (const std::optional<double> rate = rate_of(earlier_); rate && train.optimizer().is_lr_default())
      train.mutable_optimizer()->set_lr(*rate);
    for (v1::Job* job : {&stated_, &job_, result_.mutable_settled()}) *job->mutable_train() = train;
  }

  RunRecord describe_run(const v1::Inputs& inputs, const TokenCache& cache, const Datasets& datasets) {
    const int length = result_.sequence_length();
    const Corpus training("data.train", inputs.training(), cache);
    const Corpus validation("data.validation", inputs.validation(), cache);
    RunRecord record{.identity = {.data = to_hex(datasets.training->fingerprint()),
                                  .seed = job_.train().seed(),
                                  .shuffle = job_.data().shuffle(),
                                  .sequence_length = length,
                                  .global_batch_size = job_.train().global_batch_size()},
                     .settings = settings_of(stated_),
                     .config_json = job_.model().config_json()};
    record_adapters(job_, record.settings);
    if (const v1::Architecture model = model_config_of(job_).architecture; model.has_experts())
      record.settings["train.router_aux_loss"] = fmt::format("{}", model.experts().aux_loss_coefficient());
    record.settings[kTrainingDataKey] = to_hex(training.checksum_of_ids());
    if (!validation.empty()) record.settings[kValidationDataKey] = to_hex(validation.checksum_of_ids());
    if (const std::string& date = result_.settled().data().chat_date(); !date.empty())
      record.settings[kChatDateKey] = date;
    return record;
  }

  void check_free_space() {
    require_free_space(output_, checkpoint_bytes(job_) + export_bytes(job_),
                       "one checkpoint and the exported model");
    const int count = job_.fault_tolerance().keep_checkpoints() + 1;
    const int64_t free = free_bytes(output_ / "checkpoints").value_or(INT64_MAX);
    if (!earlier_.has_checkpoint() && free / count < checkpoint_bytes(job_)) {
      notify(fmt::format("warning: {} has {} free, and a long run needs space for {} checkpoints of {}",
                         output_.string(), format_size(free), count, format_size(checkpoint_bytes(job_))));
    }
  }

  void move_earlier_aside() {
    if (const fs::path aside = set_aside(output_, task_of(job_)); !aside.empty())
      notify(fmt::format("starting over; {} in {} is now in {}",
                         task_of(job_).trains ? "what was" : "this task's result", output_.string(),
                         aside.string()));
  }

  const v1::Errand& errand_;
  v1::Job stated_;
  fs::path output_;
  const Notify& on_progress_;
  EarlierRun earlier_;
  TrainedModel trained_;
  v1::Job job_;  // with its model settled
  v1::Architecture model_;
  v1::Preparation result_;
};

}  // namespace

v1::Preparation prepare_job(const v1::Errand& errand, const Notify& on_config, const Notify& on_progress) {
  return Preparer(errand, on_progress).run(on_config);
}

}  // namespace tlcoord
