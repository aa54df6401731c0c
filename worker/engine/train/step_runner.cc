#include "worker/engine/train/step_runner.h"

#include "common/base/time.h"
#include "common/plan/settings.h"
#include "proto/job.proto.h"
#include "proto/job/communication.proto.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/train.proto.h"
#include "worker/engine/train/learning_rate.h"

namespace tlcoord {

StepRunner::StepRunner(const v1::Job& job, const v1::Plan& plan, Device& device, Groups& groups,
                       ModelState& state)
    : job_(job),
      plan_(plan),
      device_(device),
      groups_(groups),
      state_(state),
      pipeline_(plan, device, groups, state.parameters()),
      sync_(plan, device, groups.data(), state) {}

Batch StepRunner::read_batch(const SampleSource& samples, int64_t step,
                             const BatchPartition& partition) const {
  return pipeline_.read_batch(Mode::kTraining, samples, (step - 1) * job_.train().global_batch_size(),
                              partition);
}

StepResult StepRunner::train(const Batch& batch, int64_t step, const StepHooks& hooks) {
  const Meters before = read_meters();
  const BatchAgreement agreement = pipeline_.agree_on(batch);
  pipeline_.run(program_for(batch, agreement), batch, agreement,
                [&](const Bucket& bucket) { reduce(bucket, hooks); });
  finish_gradients();
  hooks.await_copies();
  pipeline_.sum_totals(hooks.vote());
  const Tensor expert_loads = pipeline_.expert_loads();
  if (expert_loads) groups_.world().all_reduce(expert_loads, Reduction::kSum, device_.compute_stream());
  // This waits for the device. An aborted collective leaves garbage, which a queued update would apply.
  StepResult result = pipeline_.read_totals();
  if (expert_loads) result.routing = read_routing(result, agreement);
  confirm_collectives();
  hooks.before_update();
  update(step);
  device_.compute_stream().synchronize();
  if (shards_optimizer(plan_) && !shards_weights(plan_)) confirm_collectives();  // the weights' all-gather
  count_step_since(before);
  return result;
}

// Only NCCL can end a collective with garbage and no error.
void StepRunner::confirm_collectives() {
  if (is_on_gpus(plan_) && groups_.world().size() > 1) groups_.await_all();
}

RoutingStats StepRunner::read_routing(const StepResult& result, const BatchAgreement& agreement) const {
  const Tensor loads = pipeline_.expert_loads();
  std::vector<float> tokens(loads.elements());
  device_.download(loads, tokens.data());
  return RoutingStats::of(result.aux_loss_sum / static_cast<double>(agreement.sequences * loads.rows),
                          tokens);
}

const Program& StepRunner::program_for(const Batch& batch, const BatchAgreement& agreement) {
  constexpr size_t kMostPrograms = 16;  // examples of uneven length can need a new one at any step
  const std::pair key(batch.parts.size(), agreement.most_parts);
  if (!programs_.contains(key)) {
    if (programs_.size() == kMostPrograms) programs_.clear();
    Program& made = programs_[key] = pipeline_.program_for(batch, agreement);
    if (!shards_gradients(plan_))
      add_reductions(made, sync_.buckets(), pipeline_.blocks_of_chunks(), plan_.communication().overlap());
  }
  const Program& program = programs_.at(key);
  const auto reduces = [](const Instruction& each) {
    const auto* move = std::get_if<ShardMove>(&each);
    return move != nullptr && move->kind == ShardMove::kReduceScatter;
  };
  counters_.set_gradient_syncs(counters_.gradient_syncs() +
                               std::ranges::count_if(program.instructions, reduces));
  return program;
}

void StepRunner::reduce(const Bucket& bucket, const StepHooks& hooks) {
  if (bucket.is_compressed && has_residuals(plan_)) hooks.await_copies();
  if (bucket.method != SumMethod::kDirect) groups_.timeline.compute("encoding");
  sync_.start(bucket);
  counters_.set_gradient_syncs(counters_.gradient_syncs() + 1);
}

void StepRunner::finish_gradients() {
  groups_.timeline.compute("");
  sync_.finish();
  groups_.timeline.compute("gradient norm");
  const ParameterLayout& layout = state_.layout();
  // After the reduction over dp, so that all copies add the same terms and stay bit-equal.
  for (const ParameterShard& shard : layout.shards) {
    const auto sum_over = [&](Communicator& holders) {
      for (const Range part : state_.own_parts(shard.span()))
        holders.all_reduce(state_.gradients(part), Reduction::kSum, device_.compute_stream());
    };
    if (shard.spec.gradient_summed_over[Axis::kTp]) sum_over(groups_[Axis::kTp]);
    if (shard.spec.gradient_summed_over[Axis::kPp]) sum_over(groups_.tied());
    if (shard.spec.most_shards > 0) sum_over(groups_.kv_copies());
  }

  for (const Range part : state_.own_parts({0, layout.elements})) {
    for (const auto& [run, is_counted] :
         layout.runs_in(part, [](const ParameterShard& shard) { return shard.owned; })) {
      if (is_counted)
        device_.optimizer_kernels().add_squares(state_.gradients(run), pipeline_.total(kGradientSquares));
    }
  }
  groups_.timeline.compute("");
}

void StepRunner::update(int64_t step) {
  groups_.timeline.compute("update");
  const v1::Optimizer& optimizer = job_.train().optimizer();
  state_.update({.lr = learning_rate(optimizer, step),
                 .beta1 = optimizer.beta1(),
                 .beta2 = optimizer.beta2(),
                 .eps = optimizer.eps(),
                 .weight_decay = optimizer.weight_decay(),
                 .max_gradient_norm = optimizer.grad_clip(),
                 .step = step,
                 .token_count = pipeline_.total(kCountedTokens),
                 .gradient_squares = pipeline_.total(kGradientSquares)});
  groups_.timeline.compute("");
  sync_.share_weights();
}

StepRunner::Meters StepRunner::read_meters() const {
  Meters meters{Clock::now(), groups_.traffic(), device_.compute_stream().blocked_seconds(), 0};
  meters.traffic.bytes -= sync_.bytes_counted_again();
  // A stage that ends its passes early waits for the other stages in the step's last all-reduces.
  if (groups_[Axis::kPp].size() > 1)
    meters.seconds_between_stages = groups_[Axis::kPp].traffic().seconds + groups_.tied().traffic().seconds +
                                    groups_.world().traffic().seconds;
  return meters;
}

void StepRunner::count_step_since(const Meters& before) {
  const Meters now = read_meters();
  const double blocked = now.blocked_seconds - before.blocked_seconds;
  const double bubble = std::min(blocked, now.seconds_between_stages - before.seconds_between_stages);
  counters_.set_communications(counters_.communications() + now.traffic.operations -
                               before.traffic.operations);
  counters_.set_bytes_communicated(counters_.bytes_communicated() + now.traffic.bytes - before.traffic.bytes);
  counters_.set_communication_seconds(counters_.communication_seconds() + now.traffic.seconds -
                                      before.traffic.seconds);
  counters_.set_compute_seconds(counters_.compute_seconds() + seconds_since(before.time) - blocked);
  counters_.set_bubble_seconds(counters_.bubble_seconds() + bubble);
  counters_.set_exposed_seconds(counters_.exposed_seconds() + blocked - bubble);
  counters_.set_steps(counters_.steps() + 1);
}

}  // namespace tlcoord
