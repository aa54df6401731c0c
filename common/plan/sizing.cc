#include "common/plan/sizing.h"

#include <set>

#include "common/base/error.h"
#include "common/base/gpus.h"
#include "common/base/units.h"
#include "common/plan/activations.h"
#include "common/plan/schedule.h"
#include "common/plan/settings.h"
#include "common/spec/gpu_models.h"
#include "common/spec/job_check.h"
#include "proto/job/generate.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

// Enough for matmuls at full speed. On a CPU, more tokens only overflow its caches.
constexpr int kAutoMicroBatchTokensOnCpu = 1024;
constexpr int kAutoMicroBatchTokensOnGpu = 32768;
constexpr int kAutoMicroBatchesPerStage = 4;
// When generating: the sequences and the tokens of one pass. Prompts are prefilled in chunks, so that they
// delay the other sequences only a little.
constexpr int kAutoSequencesOnCpu = 32;
constexpr int kAutoSequencesOnGpu = 256;
constexpr int kPassTokensOnCpu = 512;
constexpr int kPassTokensOnGpu = 4096;
constexpr int64_t kMaxPasses = 1 << 16;  // micro-batches × virtual stages; bounds the time to plan

int most_passes(const v1::Plan& plan) {
  return static_cast<int>(kMaxPasses / plan.pp() / virtual_stages(plan));
}

int share_of(const v1::Job& job, const v1::Plan& plan) {
  return static_cast<int>(ceil_div(job.train().global_batch_size(), plan.dp()));
}

int useful_size(const v1::Plan& plan) {
  return std::max(1, (is_on_gpus(plan) ? kAutoMicroBatchTokensOnGpu : kAutoMicroBatchTokensOnCpu) /
                         plan.sequence_length());
}

[[noreturn]] void refuse_memory(const v1::Plan& plan, const std::string& problem) {
  throw JobError("resources.max_memory_per_device", "under {} with micro-batches of {}, {}",
                 Mesh::of(plan).to_string(), plan.micro_batch_size(), problem);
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

void apply(const v1::Job& job, const Sizing& sizing, v1::Plan& plan) {
  plan.set_micro_batch_size(sizing.micro_batch_size);
  plan.set_micro_batches(static_cast<int>(ceil_div(share_of(job, plan), sizing.micro_batch_size)));
  plan.set_strategy(sizing.strategy);
  // A deferred weight gradient needs activations that these strategies do not keep.
  if (splits_backward(plan.schedule()) && sizing.strategy >= v1::MEMORY_STRATEGY_AGGRESSIVE)
    plan.set_schedule(v1::SCHEDULE_1F1B);
}

// The candidates for needing most memory: the stages with the embedding and the head, and the earliest of the
// stages with most layers, which has the most micro-batches in flight.
std::set<int> fullest_stages(const v1::Plan& plan) {
  int deepest = 0;
  for (int stage = 1; stage < plan.pp(); ++stage) {
    if (layer_count(plan, stage) > layer_count(plan, deepest)) deepest = stage;
  }
  return {0, deepest, plan.pp() - 1};
}

std::vector<Sizing> sizings_among(const v1::Job& job, v1::Plan plan, const std::vector<int>& sizes) {
  std::vector<std::pair<int, int64_t>> states;
  for (const int stage : fullest_stages(plan)) states.emplace_back(stage, count_state(plan, stage).total());
  const ModelSpec model(plan.architecture());
  std::vector<Sizing> all;
  for (const v1::MemoryStrategy strategy : strategies_of(job.memory(), plan)) {
    for (const int size : sizes) {
      Sizing& sizing = all.emplace_back(Sizing{size, strategy});
      apply(job, sizing, plan);
      sizing.cost = predict_step(job, plan, model);
      const PipelineShape shape{plan.pp(), plan.micro_batches(), virtual_stages(plan)};
      for (const auto& [stage, state] : states) {
        const InFlight sketch{.slots = most_in_flight(plan.schedule(), shape, stage),
                              .boundary_buffers = plan.pp() > 1 ? 1 : 0};
        sizing.least_bytes =
            std::max(sizing.least_bytes, state + lay_out_activations(plan, model, stage, sketch).bytes);
      }
    }
  }
  std::stable_sort(all.begin(), all.end(),
                   [](const Sizing& a, const Sizing& b) { return a.cost.seconds() < b.cost.seconds(); });
  return all;
}

v1::Plan complete(const v1::Job& job, v1::Plan plan, const Sizing& sizing) {
  apply(job, sizing, plan);
  if (const v1::DynamicBatching& bounds = job.train().dynamic_batching(); bounds.enabled()) {
    // These schedules hold every micro-batch's activations at once, so dynamic batching must not make more
    // micro-batches.
    const bool holds_all =
        plan.schedule() == v1::SCHEDULE_GPIPE || plan.schedule() == v1::SCHEDULE_ROUND_ROBIN;
    const int64_t count = ceil_div(largest_share(job.train().global_batch_size(), plan.dp()),
                                   holds_all ? sizing.micro_batch_size : bounds.min_micro_batch_size());
    plan.set_most_micro_batches(static_cast<int>(std::min<int64_t>(count, most_passes(plan))));
  }
  plan = with_micro_batch_size(std::move(plan), job.train().global_batch_size(), sizing.micro_batch_size);
  count_copies(plan, wants_snapshots(job));
  plan.set_step_seconds(predict_step(job, plan).seconds());
  return plan;
}

// Lays the memory out for the largest micro-batch that dynamic batching may try.
v1::Plan with_room_to_grow(const v1::Job& job, v1::Plan plan, const Sizing& sizing,
                           const MemoryCheck& check_memory) {
  const v1::DynamicBatching& bounds = job.train().dynamic_batching();
  if (!bounds.enabled()) return plan;
  const int most = bounds.max_micro_batch_size() != 0 ? bounds.max_micro_batch_size() : INT32_MAX;
  for (int size = std::min(most, largest_share(job.train().global_batch_size(), plan.dp()));
       size > plan.micro_batch_size(); size /= 2) {
    v1::Plan roomier = plan;
    roomier.set_largest_micro_batch(size);
    roomier = complete(job, std::move(roomier), sizing);
    if (memory_problem(job, roomier, check_memory).empty()) return roomier;
  }
  return plan;
}

// Evaluation and generation have no global batch, so they take as many micro-batches as keep the pipeline
// busy.
v1::Plan size_forward_only(const v1::Job& job, v1::Plan plan, const MemoryCheck& check_memory) {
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
    if (size == 0) size = useful_size(plan);
  }
  for (;; size /= 2) {
    plan.set_micro_batch_size(size);
    count_memory(plan, programs_of(plan));
    const std::string problem = memory_problem(job, plan, check_memory);
    if (problem.empty()) return plan;
    if (job.train().micro_batch_size() != 0 || size == 1) refuse_memory(plan, problem);
  }
}

v1::Plan size_training(const v1::Job& job, const v1::Plan& outline, const MemoryCheck& check_memory) {
  const int for_pipeline =
      share_of(job, outline) / (outline.pp() == 1 ? 1 : kAutoMicroBatchesPerStage * outline.pp());
  const std::vector<int> sizes = sizes_from(job, outline, std::min(for_pipeline, useful_size(outline)));
  const std::vector<v1::MemoryStrategy> strategies = strategies_of(job.memory(), outline);
  std::vector<Sizing> all = sizings_among(job, outline, sizes);
  std::stable_partition(all.begin(), all.end(), [&](const Sizing& each) {
    return each.micro_batch_size == sizes.front() && each.strategy == strategies.front();
  });
  for (const Sizing& sizing : all) {
    if (std::optional<v1::Plan> plan = try_sizing(job, outline, sizing, check_memory))
      return std::move(*plan);
  }
  const v1::Plan leanest = complete(job, outline, {sizes.back(), strategies.back()});
  refuse_memory(leanest, memory_problem(job, leanest, check_memory));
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

std::vector<Sizing> sizings_of(const v1::Job& job, v1::Plan outline) {
  const std::vector<int> sizes = sizes_from(job, outline, useful_size(outline));
  return sizings_among(job, std::move(outline), sizes);
}

std::optional<v1::Plan> try_sizing(const v1::Job& job, v1::Plan outline, const Sizing& sizing,
                                   const MemoryCheck& check_memory) {
  outline.mutable_stages(0)->mutable_memory()->set_total(sizing.least_bytes);
  if (!memory_problem(job, outline, check_memory).empty()) return std::nullopt;
  v1::Plan plan = complete(job, std::move(outline), sizing);
  if (!memory_problem(job, plan, check_memory).empty()) return std::nullopt;
  return with_room_to_grow(job, std::move(plan), sizing, check_memory);
}

v1::Plan size_plan(const v1::Job& job, const v1::Plan& outline, const MemoryCheck& check_memory) {
  const auto size = [&](const v1::Plan& each) {
    return task_of(job).trains ? size_training(job, each, check_memory)
                               : size_forward_only(job, each, check_memory);
  };
  try {
    return size(outline);
  } catch (const JobError&) {
    // Balancing by work moves layers away from the head's stage, which makes the other stages need more
    // memory. So try an even split too.
    v1::Plan even = outline;
    split_layers(even, ModelSpec(even.architecture()), virtual_stages(outline), Split::kEvenly);
    if (layer_count(even, even.pp() - 1) == layer_count(outline, even.pp() - 1)) throw;
    return size(even);
  }
}

v1::Plan with_micro_batch_size(v1::Plan plan, int global_batch_size, int micro_batch_size) {
  const int64_t micro_batches = ceil_div(ceil_div(global_batch_size, plan.dp()), micro_batch_size);
  if (micro_batches > most_passes(plan)) {
    throw JobError("train.micro_batch_size", "{} micro-batches × {} stages is over the limit of {} a step",
                   micro_batches, plan.pp() * virtual_stages(plan), kMaxPasses);
  }
  plan.set_micro_batch_size(micro_batch_size);
  plan.set_micro_batches(static_cast<int>(micro_batches));
  const std::vector<Program> programs = programs_of(plan);
  plan.set_bubble_fraction(play_step(plan, programs).bubble_fraction());
  count_memory(plan, programs);
  return plan;
}

}  // namespace tlcoord
