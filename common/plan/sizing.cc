#include "common/plan/sizing.h"

#include "common/base/error.h"
#include "common/base/gpus.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/plan/activations.h"
#include "common/plan/outline.h"
#include "common/plan/schedule.h"
#include "common/plan/settings.h"
#include "common/plan/zero.h"
#include "common/spec/gpu_models.h"
#include "common/spec/job_check.h"
#include "proto/job/communication.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/job/train.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

// Enough for matmuls at full speed. On a CPU, more tokens only overflow its caches.
constexpr int kAutoMicroBatchTokensOnCpu = 1024;
constexpr int kAutoMicroBatchTokensOnGpu = 32768;
constexpr int64_t kAutoTokensPerExpert = 256;  // a micro-batch reads all experts' weights, whatever its size
constexpr int kAutoMicroBatchesPerStage = 4;
// When generating: the sequences and the tokens of one pass. Prompts are prefilled in chunks, so that they
// delay the other sequences only a little.
constexpr int kAutoSequencesOnCpu = 32;
constexpr int kAutoSequencesOnGpu = 256;
constexpr int kPassTokensOnCpu = 512;
constexpr int kPassTokensOnGpu = 4096;
// Micro-batches × virtual stages, which bounds the time to plan. From ZeRO-2 on it is micro-batches × layers,
// since a program then has instructions for each block.
constexpr int64_t kMaxPasses = 1 << 16;

// The most micro-batches that a step may have.
int most_passes(const v1::Plan& plan) {
  const int64_t parts =
      shards_gradients(plan) ? plan.architecture().layers() : plan.pp() * virtual_stages(plan);
  return static_cast<int>(kMaxPasses / parts);
}

int share_of(const v1::Job& job, const v1::Plan& plan) {
  return static_cast<int>(ceil_div(job.train().global_batch_size(), plan.dp()));
}

int useful_size_of(const v1::Plan& plan) {
  int64_t tokens = is_on_gpus(plan) ? kAutoMicroBatchTokensOnGpu : kAutoMicroBatchTokensOnCpu;
  if (const v1::Experts& experts = plan.architecture().experts(); experts.count() > 0)
    tokens =
        std::max(tokens, kAutoTokensPerExpert * experts.count() / experts.per_token() / expert_ranks(plan));
  return static_cast<int>(std::max<int64_t>(1, tokens * context_ranks(plan) / plan.sequence_length()));
}

// The micro-batch sizes to try: `wanted` and its halvings, within the job's bounds. Each is rounded down so
// that it divides a replica's samples as evenly as it can.
std::vector<int> sizes_from(const v1::Job& job, const v1::Plan& plan, int wanted) {
  const int share = share_of(job, plan);
  if (job.train().micro_batch_size() != 0) return {std::min(share, job.train().micro_batch_size())};
  const v1::DynamicBatching& bounds = job.train().dynamic_batching();
  const auto by_passes = static_cast<int>(ceil_div(share, std::max(1, most_passes(plan))));
  const int least =
      std::min(share, std::max(by_passes, bounds.enabled() ? bounds.min_micro_batch_size() : 1));
  if (bounds.enabled() && bounds.max_micro_batch_size() != 0)
    wanted = std::min(wanted, bounds.max_micro_batch_size());
  std::vector<int> sizes;
  for (int size = wanted; sizes.empty() || sizes.back() > least; size = sizes.back() / 2)
    sizes.push_back(std::max(least, static_cast<int>(even_part(share, size))));
  return sizes;
}

std::vector<v1::MemoryStrategy> strategies_of(const v1::MemoryOptions& memory, const v1::Plan& plan) {
  auto least = memory.gradient_checkpointing() ? v1::MEMORY_STRATEGY_AGGRESSIVE : v1::MEMORY_STRATEGY_BASIC;
  if (memory.strategy() != v1::MEMORY_STRATEGY_AUTO) return {std::max(least, memory.strategy())};
  // Activations are most of a LoRA job's memory. A CPU recomputes a third of them in about 1% of its time,
  // and other programs can use what it leaves free.
  if (has_frozen_weights(plan) && !is_on_gpus(plan)) least = std::max(least, v1::MEMORY_STRATEGY_STANDARD);
  std::vector<v1::MemoryStrategy> all;
  for (int each = least; each <= v1::MemoryStrategy_MAX; ++each)
    all.push_back(static_cast<v1::MemoryStrategy>(each));
  return all;
}

void set_sharding(const Sharding& sharding, v1::Plan& plan) {
  plan.set_zero(sharding.zero);
  plan.set_zero_group(sharding.zero > 0 ? sharding.zero_group : 0);
  plan.set_sequence_parallel(sharding.sequence_parallel);
  plan.set_offload(sharding.offload);
}

// Adds the programs' figures and the memory to a plan that has its sizing.
v1::Plan lay_out(const v1::Job& job, v1::Plan plan) {
  const int size = plan.micro_batch_size();
  if (const v1::DynamicBatching& bounds = job.train().dynamic_batching(); bounds.enabled()) {
    // These schedules hold every micro-batch's activations at once, so dynamic batching must not make more
    // micro-batches.
    const bool holds_all =
        plan.schedule() == v1::SCHEDULE_GPIPE || plan.schedule() == v1::SCHEDULE_ROUND_ROBIN;
    const int64_t count = ceil_div(largest_share(job.train().global_batch_size(), plan.dp()),
                                   holds_all ? size : bounds.min_micro_batch_size());
    plan.set_most_micro_batches(static_cast<int>(std::min<int64_t>(count, most_passes(plan))));
  }
  plan = with_micro_batch_size(std::move(plan), job.train().global_batch_size(), size);
  count_copies(plan, wants_snapshots(job));
  plan.set_step_seconds(predict_step(job, plan).seconds());
  return plan;
}

// Lays the memory out for the largest micro-batch that dynamic batching may try.
v1::Plan with_room_to_grow(const v1::Job& job, v1::Plan plan, const MemoryCheck& check_memory) {
  const v1::DynamicBatching& bounds = job.train().dynamic_batching();
  if (!bounds.enabled()) return plan;
  const int most = bounds.max_micro_batch_size() != 0 ? bounds.max_micro_batch_size() : INT32_MAX;
  for (int size = std::min(most, largest_share(job.train().global_batch_size(), plan.dp()));
       size > plan.micro_batch_size(); size /= 2) {
    v1::Plan roomier = plan;
    roomier.set_largest_micro_batch(size);
    roomier = lay_out(job, std::move(roomier));
    if (memory_problem(job, roomier, check_memory).empty()) return roomier;
  }
  return plan;
}

// Evaluation and generation have no global batch, so they take as many micro-batches as keep the pipeline
// busy. Returns the smallest plan if none fits.
v1::Plan size_forward_only(const v1::Job& job, v1::Plan plan, const MemoryCheck& check_memory) {
  set_sharding(shardings_of(job, plan).front(), plan);
  const bool on_gpus = is_on_gpus(plan);
  int size = job.train().micro_batch_size();
  if (mode_of(plan) == Mode::kDecoding) {
    int most = job.generate().max_batch_size();
    if (most == 0) most = plan.pp() * (on_gpus ? kAutoSequencesOnGpu : kAutoSequencesOnCpu);
    plan.set_micro_batches(std::min(most, plan.pp()));
    size = most / plan.micro_batches();
    plan.set_pass_tokens(std::max(2 * size, on_gpus ? kPassTokensOnGpu : kPassTokensOnCpu));
  } else {
    plan.set_micro_batches(
        plan.pp() == 1 ? 1 : std::min(kAutoMicroBatchesPerStage * plan.pp(), most_passes(plan)));
    if (size == 0) size = useful_size_of(plan);
  }
  for (;; size /= 2) {
    plan.set_micro_batch_size(size);
    count_memory(plan, programs_of(plan));
    if (job.train().micro_batch_size() != 0 || size == 1 || memory_problem(job, plan, check_memory).empty())
      return plan;
  }
}

std::optional<v1::Plan> size_training(const v1::Job& job, const ModelSpec& model, const v1::Plan& outline,
                                      int zero, const MemoryCheck& check_memory) {
  Sizer sizer(job, model, outline);
  const int for_pipeline =
      share_of(job, outline) / (outline.pp() == 1 ? 1 : kAutoMicroBatchesPerStage * outline.pp());
  std::vector<Sizing> all;
  for (const Sharding& sharding : shardings_of(job, outline)) {
    if (sharding.zero == zero)
      std::ranges::copy(sizer.sizings(sharding, std::min(for_pipeline, sizer.useful_size())),
                        std::back_inserter(all));
  }
  const Sizing plain = all.front();
  // Activation offload takes a great deal of host memory or disk, so it comes last even where it is a little
  // quicker.
  std::ranges::stable_sort(all, {}, [&](const Sizing& each) {
    const bool is_plain = each.micro_batch_size == plain.micro_batch_size && each.strategy == plain.strategy;
    return std::tuple(!is_plain, each.strategy == v1::MEMORY_STRATEGY_EXTREME, each.cost.seconds());
  });
  for (const Sizing& sizing : all) {
    if (std::optional<v1::Plan> plan = sizer.try_sizing(sizing, check_memory)) return plan;
  }
  return std::nullopt;
}

// The outline, and if that differs the same with its layers split evenly. Balancing by work moves layers away
// from the head's stage, which makes the other stages need more memory.
std::vector<v1::Plan> splits_of(const v1::Plan& outline, const ModelSpec& model) {
  v1::Plan even = outline;
  split_layers(even, model, virtual_stages(outline), Split::kEvenly);
  if (layer_count(even, even.pp() - 1) == layer_count(outline, even.pp() - 1)) return {outline};
  return {outline, even};
}

v1::Plan leanest_plan(const v1::Job& job, const v1::Plan& outline, const MemoryCheck& check_memory) {
  const ModelSpec model(outline.architecture());
  const v1::Plan even = splits_of(outline, model).back();
  if (!task_of(job).trains) return size_forward_only(job, even, check_memory);
  Sizer sizer(job, model, even);
  std::vector<Sizing> smallest;
  for (const Sharding& sharding : shardings_of(job, outline))
    smallest.push_back(sizer.sizings(sharding, 1).back());
  return sizer.complete(
      std::ranges::min(smallest, {}, [&](const Sizing& each) { return sizer.least_bytes(each); }));
}

}  // namespace

std::string memory_problem(const v1::Job& job, const v1::Plan& plan, const MemoryCheck& check_memory) {
  const int64_t limit = job.resources().max_memory_per_device_bytes();
  if (limit > 0 && peak_memory(plan) > limit) {
    return fmt::format("a rank needs {}, but resources.max_memory_per_device is {}",
                       format_size(peak_memory(plan)), format_size(limit));
  }
  if (const GpuModel* gpu = find_gpu_model(job.hardware().gpu())) {
    // The data sheets' gigabytes are a little short of binary ones.
    const int64_t room = usable_gpu_memory(int64_t{gpu->memory_gb} * 1'000 << 20);
    if (device_memory_needed(plan) > room)
      return fmt::format("a rank needs {}, and one {} has room for {}",
                         format_size(device_memory_needed(plan)), gpu->name, format_size(room));
  }
  return check_memory ? check_memory(plan) : "";
}

std::vector<Sharding> shardings_of(const v1::Job& job, const v1::Plan& outline) {
  const v1::Parallel& stated = job.parallel();
  int least = 0;
  int most = 0;
  if (has_ranks_to_shard_over(job, outline)) {
    const v1::Sync sync = job.communication().sync();
    least = std::max(stated.zero(), sync == v1::SYNC_REDUCE_SCATTER ? 1 : 0);
    most = compresses_gradients(outline) ? 1 : 3;
    if (stated.has_zero() || sync == v1::SYNC_ALL_GATHER) most = least;
  }
  std::vector<bool> with_sequence_parallel = {true, false};
  if (stated.has_sequence_parallel()) with_sequence_parallel = {stated.sequence_parallel()};
  if (outline.tp() == 1 || task_of(job).uses_kv_cache) with_sequence_parallel = {false};
  v1::Offload offload = task_of(job).trains ? job.memory().offload() : v1::OFFLOAD_NONE;
  if (offload == v1::OFFLOAD_CPU && !is_on_gpus(outline)) offload = v1::OFFLOAD_NONE;

  std::vector<Sharding> all;
  for (int zero = least; zero <= most; ++zero) {
    for (const bool is_on : with_sequence_parallel)
      all.push_back({zero, stated.zero_group(), is_on, offload});
  }
  return all;
}

Sizer::Sizer(const v1::Job& job, const ModelSpec& model, v1::Plan outline)
    : job_(job),
      model_(model),
      plan_(std::move(outline)),
      schedule_(plan_.schedule()),
      rates_(rates_for(job, plan_)),
      stages_(distinct_stages(plan_, model)) {}

int Sizer::useful_size() const { return useful_size_of(plan_); }

std::vector<Sizing> Sizer::sizings(const Sharding& sharding, int largest) {
  set_sharding(sharding, plan_);
  const std::vector<int> sizes = sizes_from(job_, plan_, largest);
  std::vector<Sizing> all;
  for (const v1::MemoryStrategy strategy : strategies_of(job_.memory(), plan_)) {
    for (const int size : sizes) {
      Sizing& sizing = all.emplace_back(Sizing{sharding, size, strategy});
      apply(sizing, plan_);
      sizing.cost = predict_step(job_, plan_, rates_, stages_);
    }
  }
  return all;
}

int64_t Sizer::state_bytes(const Sizing& sizing) {
  apply(sizing, plan_);
  int64_t most = 0;
  for (const StageBlocks& blocks : stages_) most = std::max(most, estimate_state_bytes(plan_, blocks));
  return most;
}

int64_t Sizer::least_bytes(const Sizing& sizing) {
  apply(sizing, plan_);
  const PipelineShape shape{plan_.pp(), plan_.micro_batches(), virtual_stages(plan_)};
  int64_t most = 0;
  for (const StageBlocks& blocks : stages_) {
    const InFlight in_flight{.slots = most_in_flight(plan_.schedule(), shape, blocks.stage),
                             .boundary_buffers = plan_.pp() > 1 ? 1 : 0};
    most = std::max(most, estimate_state_bytes(plan_, blocks) +
                              estimate_activation_bytes(plan_, model_, blocks.stage, in_flight));
  }
  return most;
}

const v1::Plan& Sizer::sketch(const Sizing& sizing, int64_t bytes) {
  apply(sizing, plan_);
  plan_.mutable_stages(0)->mutable_memory()->set_total(bytes);
  return plan_;
}

v1::Plan Sizer::complete(const Sizing& sizing) const {
  v1::Plan plan = plan_;
  apply(sizing, plan);
  return lay_out(job_, std::move(plan));
}

std::optional<v1::Plan> Sizer::try_sizing(const Sizing& sizing, const MemoryCheck& check_memory) {
  if (!memory_problem(job_, sketch(sizing, least_bytes(sizing)), check_memory).empty()) return std::nullopt;
  v1::Plan plan = complete(sizing);
  if (!memory_problem(job_, plan, check_memory).empty()) return std::nullopt;
  return with_room_to_grow(job_, std::move(plan), check_memory);
}

void Sizer::apply(const Sizing& sizing, v1::Plan& plan) const {
  set_sharding(sizing.sharding, plan);
  plan.set_micro_batch_size(sizing.micro_batch_size);
  plan.set_micro_batches(static_cast<int>(ceil_div(share_of(job_, plan), sizing.micro_batch_size)));
  plan.set_strategy(sizing.strategy);
  // A deferred weight gradient needs activations that these strategies do not keep.
  const bool cannot_defer = splits_backward(schedule_) && sizing.strategy >= v1::MEMORY_STRATEGY_AGGRESSIVE;
  plan.set_schedule(cannot_defer ? v1::SCHEDULE_1F1B : schedule_);
}

std::optional<v1::Plan> try_to_size(const v1::Job& job, const v1::Plan& outline,
                                    const MemoryCheck& check_memory) {
  const ModelSpec model(outline.architecture());
  const std::vector<Sharding> shardings = shardings_of(job, outline);
  const std::vector<v1::Plan> splits = splits_of(outline, model);
  for (int zero = shardings.front().zero; zero <= shardings.back().zero; ++zero) {
    for (const v1::Plan& split : splits) {
      if (task_of(job).trains) {
        if (std::optional<v1::Plan> plan = size_training(job, model, split, zero, check_memory)) return plan;
      } else if (v1::Plan plan = size_forward_only(job, split, check_memory);
                 memory_problem(job, plan, check_memory).empty()) {
        return plan;
      }
    }
  }
  return std::nullopt;
}

v1::Plan size_plan(const v1::Job& job, const v1::Plan& outline, const MemoryCheck& check_memory) {
  if (std::optional<v1::Plan> plan = try_to_size(job, outline, check_memory)) return *std::move(plan);
  const v1::Plan leanest = leanest_plan(job, outline, check_memory);
  throw JobError("resources.max_memory_per_device", "under {} with {}micro-batches of {}, {}",
                 Mesh::of(leanest).to_string(),
                 shards_optimizer(leanest) ? fmt::format("ZeRO-{} and ", zero_stage(leanest)) : "",
                 leanest.micro_batch_size(), memory_problem(job, leanest, check_memory));
}

v1::Plan with_micro_batch_size(v1::Plan plan, int global_batch_size, int micro_batch_size) {
  const int64_t micro_batches = ceil_div(ceil_div(global_batch_size, plan.dp()), micro_batch_size);
  if (micro_batches > most_passes(plan)) {
    throw JobError("train.micro_batch_size", "{} micro-batches × {} is over the limit of {} a step{}",
                   micro_batches,
                   shards_gradients(plan) ? count_of(plan.architecture().layers(), "layer")
                                          : count_of(int64_t{plan.pp()} * virtual_stages(plan), "stage"),
                   kMaxPasses, shards_gradients(plan) ? " from ZeRO-2 on" : "");
  }
  plan.set_micro_batch_size(micro_batch_size);
  plan.set_micro_batches(static_cast<int>(micro_batches));
  const std::vector<Program> programs = programs_of(plan);
  plan.set_bubble_fraction(play_step(plan, programs).bubble_fraction());
  count_memory(plan, programs);
  return plan;
}

}  // namespace tlcoord
