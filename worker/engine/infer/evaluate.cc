#include <cmath>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/output/job_weights.h"
#include "common/output/output_folder.h"
#include "proto/attempt.proto.h"
#include "proto/errand.proto.h"
#include "worker/engine/infer/tasks.h"
#include "worker/engine/runtime/diverged.h"
#include "worker/engine/runtime/initial_weights.h"
#include "worker/engine/runtime/job_inputs.h"
#include "worker/engine/runtime/output_lease.h"
#include "worker/engine/runtime/pipeline_runner.h"

namespace tlcoord {
namespace {

class Evaluation {
 public:
  Evaluation(const v1::RankStart& start, Device& device, Groups& groups, Supervisor& supervisor)
      : start_(start),
        groups_(groups),
        supervisor_(supervisor),
        lease_(lease_output(start, groups)),
        state_(device, start.plan(), start.rank()),
        runner_(start.plan(), device, groups, state_.parameters()) {}

  Outcome run() {
    const JobInputs inputs = open_inputs(start_, groups_, supervisor_);
    load_initial_weights(state_, start_, groups_);
    runner_.prepare_kernels();
    progress_.set_phase(v1::PHASE_VALIDATION);
    for (const ValidationSet& set : inputs.datasets.validation)
      progress_.set_steps(progress_.steps() + set.samples->count());
    supervisor_.report(progress_);
    began_ = Clock::now();
    for (const ValidationSet& set : inputs.datasets.validation) score(set);
    if (!std::isfinite(total_.loss()))
      throw DivergedError("the loss is not finite; check the model's weights");
    if (start_.rank() == 0) publish(total_, inputs.validation_files);
    return Outcome::kFinished;
  }

 private:
  void score(const ValidationSet& set) {
    const v1::Plan& plan = start_.plan();
    const int64_t at_once = int64_t{plan.dp()} * plan.micro_batches() * plan.micro_batch_size();
    StepResult of_set;
    for (int64_t index = 0; index < ceil_div(set.samples->count(), at_once); ++index) {
      const Range samples = chunk(set.samples->count(), at_once, index);
      const Batch batch = runner_.read_for_scoring(*set.samples, samples);
      const StepResult part = runner_.evaluate(batch, {});
      of_set.add_loss_of(part);
      total_.add_loss_of(part);
      tokens_read_ += batch.global_tokens;
      progress_.set_step(progress_.step() + samples.size());
      if (std::isfinite(total_.loss())) progress_.set_loss(total_.loss());
      progress_.set_tokens_per_second(static_cast<double>(tokens_read_) / seconds_since(began_));
      *progress_.mutable_counters() = counters_of(groups_.traffic());
      supervisor_.report(progress_);
    }
    if (!set.name.empty()) losses_[set.name] = of_set.loss();
  }

  void publish(const StepResult& result, const std::vector<std::string>& files) {
    const auto tokens = static_cast<int64_t>(result.tokens);
    OrderedJson report = {{"loss", result.loss()},
                          {"perplexity", std::exp(result.loss())},
                          {"tokens", tokens},
                          {"model", model_in_use(start_)},
                          {"trained_steps", start_.preparation().trained_steps()},
                          {"data", files}};
    if (!losses_.empty()) report["losses"] = losses_;
    if (const fs::path adapter = find_weights(start_.job(), start_.preparation().model_path()).adapter;
        !adapter.empty())
      report["adapter"] = adapter.string();
    const fs::path path = fs::path(start_.job().output()) / kEvaluationName;
    lease_.require_current();
    require_ours(start_.job().output(), kEvaluationName);
    write_file_atomically(path, report.dump(1, ' ', false, OrderedJson::error_handler_t::replace) + "\n");
    progress_.set_summary(fmt::format("Loss {:.6f} and perplexity {:.4f} over {}, as in {}. The model is {}.",
                                      result.loss(), std::exp(result.loss()), count_of(tokens, "token"),
                                      one_line(path.string()), one_line(describe_model(start_))));
    log::info("{}", progress_.summary());
    supervisor_.report(progress_);
  }

  const v1::RankStart& start_;
  Groups& groups_;
  Supervisor& supervisor_;
  GenerationClaim lease_;
  ModelState state_;
  PipelineRunner runner_;
  v1::Progress progress_;
  Time began_;
  StepResult total_;
  std::map<std::string, double> losses_;  // of the named sets
  int64_t tokens_read_ = 0;
};

}  // namespace

Outcome evaluate(const Rank& rank) {
  Evaluation task(rank.start, rank.device, rank.groups, rank.supervisor);
  return run_or_give_up(task, rank);
}

}  // namespace tlcoord
