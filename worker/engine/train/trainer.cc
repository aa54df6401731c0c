#include "worker/engine/train/trainer.h"

#include <cmath>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/output/best_checkpoint.h"
#include "proto/job/monitoring.proto.h"
#include "proto/job/train.proto.h"
#include "worker/engine/runtime/job_inputs.h"
#include "worker/engine/runtime/step_work.h"
#include "worker/engine/train/dynamic_batching.h"
#include "worker/engine/train/learning_rate.h"
#include "worker/engine/train/resume.h"
#include "worker/engine/train/run_report.h"
#include "worker/engine/train/saver.h"
#include "worker/engine/train/step_runner.h"
#include "worker/engine/train/tensorboard.h"
#include "worker/engine/train/trace_file.h"

namespace tlcoord {
namespace {

constexpr double kSecondsBetweenLogLines = 5;

// For checkpoints of releases that did not count tokens.
int64_t tokens_before(const SampleSource& samples, int64_t position) {
  if (!samples.lengths_vary()) return position * samples.tokens(0);
  int64_t tokens = 0;
  for (int64_t earlier = 0; earlier < position; ++earlier) tokens += samples.tokens(earlier);
  return tokens;
}

// The training loop of one rank, from state that is already restored or initialised.
class Trainer {
 public:
  Trainer(const Run& run, const JobInputs& inputs, const Restored& restored, LossWatch& loss_watch,
          TrainingMemory& memory, Supervisor& supervisor)
      : run_(run),
        job_(run.start.job()),
        groups_(run.groups),
        supervisor_(supervisor),
        samples_(*inputs.datasets.training),
        validation_sets_(inputs.datasets.validation),
        loss_watch_(loss_watch),
        memory_(memory),
        has_resumed_from_survivors_(restored.survivor.has_value()),
        runner_(job_, run.plan, run.device, run.groups, run.state),
        batching_(job_.train(), run.plan, run.groups),
        work_(run.plan, runner_.pipeline().blocks_of_chunks()),
        progress_(supervisor, restored.manifest ? restored.manifest->step : 0, run.is_leader()),
        metrics_(run.is_leader() ? std::make_unique<MetricsFile>(job_.output()) : nullptr),
        saver_(run, inputs.model_files, restored, loss_watch, metrics_.get(), progress_, supervisor) {
    if (run.is_leader() && !job_.monitoring().omits_tensorboard())
      tensorboard_.emplace(job_.output(), progress_.step(), run.notify);
  }

  Outcome run() {
    label_state(progress_.step());
    runner_.pipeline().prepare_kernels();
    log::info("holding {} on the device", format_size(run_.device.allocated_bytes()));
    try {
      return take_steps();
    } catch (const DivergedError& error) {
      throw explain_divergence(
          run_, error, std::max<int64_t>(1, std::min(loss_watch_.first_bad_step(), progress_.step())));
    }
  }

 private:
  Outcome take_steps() {
    const int64_t steps = job_.train().steps();
    saver_.start_timer();
    supervisor_.catch_stop_signal();  // from here on there is something to save
    progress_.report(v1::PHASE_STEP);
    if (progress_.step() > 0 && is_validated(progress_.step()) && !catch_up_on_validation()) return stop();
    while (progress_.step() < steps) {
      const int64_t step = progress_.step() + 1;
      const Votes votes = take_step(step);
      const bool is_last = votes.stop || step == steps;
      if (is_last) saver_.save_final(step);  // before the trace, which must not use up the grace period
      if (is_traced(step) && (is_last || !is_traced(step + 1))) finish_trace();
      if (votes.stop) return stop();
      if (is_last) break;
      saver_.save_periodically(step, votes);
      label_state(step);
    }
    progress_.report(v1::PHASE_SAVE);
    if (const int64_t spike = loss_watch_.trend().spike_step; spike != 0)
      supervisor_.notify(
          fmt::format("warning: the loss rose sharply at step {}, and has not come back", spike));
    saver_.export_model(steps);
    return Outcome::kFinished;
  }

  Votes take_step(int64_t step) {
    const Time start = Clock::now();
    const double compute_seconds_before = runner_.counters().compute_seconds();
    if (is_traced(step)) groups_.timeline.start(step);
    const Batch batch = next_batch_ ? *std::exchange(next_batch_, std::nullopt)
                                    : runner_.read_batch(samples_, step, batching_.partition());
    StepResult result = runner_.train(batch, step,
                                      {.await_copies = [&] { saver_.await_copies(step); },
                                       .vote = [&] { return vote(step); },
                                       .before_update = [&] { memory_.state.remove_label(); }});
    groups_.timeline.stop();
    loss_watch_.observe(step, result.loss());
    if (!std::isfinite(result.loss()) || !std::isfinite(result.gradient_norm)) {
      saver_.finish_earlier_saves(step);
      throw DivergedError("step {} is not finite (loss {}, gradient norm {})", step, result.loss(),
                          result.gradient_norm);
    }
    StepMetrics metrics{step, result.loss(), result.gradient_norm,
                        learning_rate(job_.train().optimizer(), step), seconds_since(start)};
    run_.milestone = {.tokens = run_.milestone.tokens + batch.global_tokens};
    metrics.tokens = run_.milestone.tokens;
    metrics.epoch = epochs_after(step);
    metrics.routing = result.routing;
    metrics.tokens_per_second = static_cast<double>(batch.global_tokens) / metrics.seconds;
    memory_.recent_steps.add(stamped(metrics));
    label_state(step);
    note_pace(batch, runner_.counters().compute_seconds() - compute_seconds_before,
              metrics.tokens_per_second);

    if (step == job_.train().steps()) result.votes.stop = false;  // finishing is as quick as stopping
    if (is_validated(step)) {
      if (!validate(metrics)) result.votes.stop = true;
      memory_.recent_steps.add(stamped(metrics));
    }
    record(metrics);
    return result.votes;
  }

  // From here until the next update, the next attempt can go on from this rank's state.
  void label_state(int64_t step) {
    if (!saver_.is_writing_best_before(step)) memory_.state.label(run_, step);
  }

  StepMetrics stamped(StepMetrics metrics) const {
    metrics.attempt = run_.start.attempt().number();
    metrics.generation = run_.generation.number();
    metrics.world_size = groups_.world().size();
    metrics.time = to_seconds(std::chrono::system_clock::now().time_since_epoch());
    return metrics;
  }

  double epochs_after(int64_t step) const {
    return static_cast<double>(step) * job_.train().global_batch_size() /
           static_cast<double>(samples_.count());
  }

  bool is_validated(int64_t step) const {
    const v1::Train& train = job_.train();
    if (validation_sets_.empty()) return false;
    if (step == train.steps()) return true;
    if (train.validate_every() > 0) return step % train.validate_every() == 0;
    return train.epochs() > 0 && std::floor(epochs_after(step)) > std::floor(epochs_after(step - 1));
  }

  // For finding stragglers and hangs, and for dynamic batching.
  void note_pace(const Batch& batch, double compute_seconds, double tokens_per_second) {
    const BatchPartition partition = batching_.partition();
    const int share = partition.shares[groups_.at[Axis::kDp]];
    if (const double extra = runner_.pipeline().extra_work(); extra != 0) {
      // As if the rank's experts had got exactly their share of the tokens.
      compute_seconds *= work_.of(batch) / (work_.of(batch) + extra * context_ranks(run_.plan));
    }
    if (samples_.lengths_vary()) {
      // As if the replica had got exactly its share of the step's work.
      const double work = work_.of(batch);
      compute_seconds *=
          work_.nominal(static_cast<double>(batch.global_tokens) * share / job_.train().global_batch_size()) /
          work;
      most_work_ = std::max(most_work_, work);
      progress_.note_growth(next_batch_ ? work_.of(*next_batch_) / most_work_ : 0);
    }
    progress_.note_compute_time(compute_seconds, share);
    batching_.observe(compute_seconds, tokens_per_second);
    if (batching_.partition() != partition) next_batch_.reset();
  }

  // The next step's samples are read before this step ends. If the data has changed, the job can then stop
  // between the two and save, rather than fail within a step.
  Votes vote(int64_t step) {
    if (step < job_.train().steps())
      next_batch_ =
          try_reading([&] { return runner_.read_batch(samples_, step + 1, batching_.partition()); });
    Votes votes = saver_.votes_for(step);
    votes.stop = supervisor_.stop_requested() || data_problem_;
    return votes;
  }

  std::optional<Batch> try_reading(const std::function<Batch()>& read) {
    try {
      return read();
    } catch (const FileError&) {
      return std::nullopt;  // the caller reads again, and fails for a new attempt if the storage still does
    } catch (const InputError& error) {
      data_problem_ = error.what();
      return std::nullopt;
    }
  }

  Outcome stop() const {
    if (data_problem_) throw InputError("{}", *data_problem_);
    return Outcome::kStopped;
  }

  // What rank 0 finds in metrics.jsonl about the step that this attempt resumes from.
  struct LoggedValidation {
    bool is_last_line = false;
    std::optional<double> loss;  // in that line
  };

  LoggedValidation logged_validation() const {
    const std::optional<StepMetrics> last = run_.is_leader() ? metrics_->last_found() : std::nullopt;
    LoggedValidation logged;
    if (last && last->step == progress_.step()) logged = {true, last->validation_loss};
    return groups_.gather(logged)[0];
  }

  // A stop or a failure may have cut short the validation of the step that this attempt resumes from. Returns
  // false if that happens again.
  bool catch_up_on_validation() {
    const LoggedValidation logged = logged_validation();
    if (logged.loss) {
      run_.milestone.validation_loss_billionths = in_billionths(*logged.loss);
      if (has_resumed_from_survivors_) saver_.note_validation(*logged.loss);
    } else if (logged.is_last_line) {
      StepMetrics last = run_.is_leader() ? metrics_->last_found().value() : StepMetrics{progress_.step()};
      if (!validate(last)) return false;
      if (!has_resumed_from_survivors_) saver_.note_late_validation(last.step, last.validation_loss.value());
      record(last);
      if (run_.is_leader()) {
        metrics_->flush();
        metrics_->sync();
      }
    } else if (has_resumed_from_survivors_) {
      // Rank 0 had got a step further, so the step's line is not the last. It may still lack its checkpoint.
      StepMetrics again{progress_.step()};
      if (!validate(again)) return false;
    }
    if (progress_.step() < job_.train().steps()) saver_.save_if_best(progress_.step());
    return true;
  }

  // Adds the validation losses to `metrics`. Returns false if it is cut short, by changed data or by a
  // request to stop: the save must fit in the grace period.
  bool validate(StepMetrics& metrics) {
    StepResult total;
    std::map<std::string, double> losses;
    for (const ValidationSet& set : validation_sets_) {
      const std::optional<StepResult> result = score(*set.samples);
      if (!result) return false;
      total.add_loss_of(*result);
      if (!set.name.empty()) losses[set.name] = result->loss();
    }
    if (!std::isfinite(total.loss()))
      throw DivergedError("the validation loss is not finite after step {}", metrics.step);
    metrics.validation_loss = total.loss();
    metrics.validation_losses = losses;

    saver_.note_validation(total.loss());
    return true;
  }

  std::optional<StepResult> score(const SampleSource& samples) {
    const int64_t batch_size = job_.train().global_batch_size();
    PipelineRunner& pipeline = runner_.pipeline();
    StepResult sum;
    for (int64_t index = 0; index < ceil_div(samples.count(), batch_size); ++index) {
      progress_.report(v1::PHASE_VALIDATION);
      const auto read = [&] {
        return pipeline.read_for_scoring(samples, chunk(samples.count(), batch_size, index));
      };
      const std::optional<Batch> batch = try_reading(read);
      if (!groups_.all_agree(!data_problem_)) return std::nullopt;
      const StepResult part =
          pipeline.evaluate(batch ? *batch : read(), {.stop = supervisor_.stop_requested()});
      if (part.votes.stop) return std::nullopt;
      sum.add_loss_of(part);
    }
    return sum;
  }

  void record(const StepMetrics& metrics) {
    progress_.note_step(metrics, runner_.counters());
    saver_.note_newest_saves();
    if (run_.is_leader()) {
      run_.generation.require_current();
      const Json line = metrics_->append(stamped(metrics));
      if (tensorboard_) tensorboard_->add(line);
      log_now_and_then(metrics);
    }
    progress_.report(v1::PHASE_STEP);
  }

  void log_now_and_then(const StepMetrics& metrics) {
    if (!metrics.validation_loss && metrics.step < job_.train().steps() && logged_at_ &&
        seconds_since(*logged_at_) < kSecondsBetweenLogLines)
      return;
    logged_at_ = Clock::now();
    log::info(
        "step {}: loss {:.4f}, gradient norm {:.4f}, {:.0f} tokens/s{}", metrics.step, metrics.loss,
        metrics.gradient_norm, metrics.tokens_per_second,
        metrics.validation_loss ? fmt::format(", validation loss {:.4f}", *metrics.validation_loss) : "");
  }

  bool is_traced(int64_t step) const {
    return step >= job_.monitoring().first_traced_step() && step <= job_.monitoring().last_traced_step();
  }

  void finish_trace() {
    progress_.report(v1::PHASE_SAVE);
    write_trace(run_);
    groups_.await_all();  // so that no step is timed while rank 0 still writes
    progress_.report(v1::PHASE_STEP);
  }

  const Run& run_;
  const v1::Job& job_;
  Groups& groups_;
  Supervisor& supervisor_;
  const SampleSource& samples_;
  const std::vector<ValidationSet>& validation_sets_;
  LossWatch& loss_watch_;
  TrainingMemory& memory_;
  bool has_resumed_from_survivors_;
  StepRunner runner_;
  DynamicBatching batching_;
  StepWork work_;
  double most_work_ = 0;  // of any step of this attempt
  std::optional<Batch> next_batch_;
  ProgressReporter progress_;
  std::unique_ptr<MetricsFile> metrics_;       // on rank 0
  std::optional<TensorBoardLog> tensorboard_;  // on rank 0
  std::optional<std::string> data_problem_;
  std::optional<Time> logged_at_;
  Saver saver_;  // last, since its threads use the rest
};

}  // namespace

Outcome train(const Rank& rank, SnapshotFiles& snapshot_files, TrainingMemory& memory) {
  const v1::RankStart& start = rank.start;
  const GenerationClaim lease = lease_output(start, rank.groups);
  const JobInputs inputs = open_inputs(start, rank.groups, rank.supervisor);
  v1::Plan plan = start.plan();
  ModelState& state = memory.state.open(rank.device, plan, start.rank());
  LossWatch loss_watch;
  Milestone milestone;
  const Run run{start,
                plan,
                inputs.record,
                loss_watch.trend(),
                milestone,
                lease,
                rank.device,
                rank.groups,
                state,
                snapshot_files,
                std::bind_front(&Supervisor::notify, &rank.supervisor)};

  const Restored restored = resume_or_initialise(run, memory);
  if (const std::optional<Manifest>& manifest = restored.manifest) {
    plan = plan_for_resuming(run, *manifest);
    milestone = manifest->milestone;
    if (milestone.tokens == 0)
      milestone.tokens =
          tokens_before(*inputs.datasets.training, manifest->step * manifest->identity.global_batch_size);
    if (!has_other_data({manifest->identity, manifest->settings}, inputs.record))
      loss_watch.resume(manifest->loss_trend);
  }
  if (run.is_leader()) describe_attempt_in_output(run, restored);

  Trainer trainer(run, inputs, restored, loss_watch, memory, rank.supervisor);
  return run_or_give_up(trainer, rank);
}

}  // namespace tlcoord
