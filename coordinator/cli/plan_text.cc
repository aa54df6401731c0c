#include "coordinator/cli/plan_text.h"

#include <fmt/core.h>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/model/lora.h"
#include "common/model/model_config.h"
#include "common/model/model_spec.h"
#include "common/plan/attention.h"
#include "common/plan/cost_model.h"
#include "common/plan/program.h"
#include "common/plan/schedule.h"
#include "common/plan/settings.h"
#include "common/plan/zero.h"
#include "common/spec/gpu_models.h"
#include "common/spec/job_check.h"
#include "common/spec/job_sizes.h"
#include "common/spec/names.h"
#include "proto/job/collectives.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/parallel.proto.h"

namespace tlcoord {
namespace {

using std::to_string;

constexpr int64_t kMostColumnsDrawn = 110;
constexpr size_t kMostStagesDrawn = 16;
constexpr size_t kMostRunsShown = 4;

std::string runs_text(const std::vector<Range>& runs) {
  std::vector<std::string> shown;
  for (const Range run : runs) {
    if (shown.size() == kMostRunsShown) return join(shown, ",") + ",...";
    shown.push_back(run.size() == 1 ? to_string(run.begin) : fmt::format("{}-{}", run.begin, run.end - 1));
  }
  return join(shown, ",");
}

std::string ranks_of_stage(const Mesh& mesh, int stage) {
  const int stride = mesh.size(Axis::kPp) == 1 ? mesh.size() : mesh.stride(Axis::kPp);
  std::vector<Range> runs;
  for (int first = stage * stride; first < mesh.size(); first += mesh.size(Axis::kPp) * stride)
    runs.push_back({first, first + stride});
  return runs_text(runs);
}

std::string batch_text(const v1::Plan& plan, const v1::Job& job) {
  if (task_of(job).trains && job.data().has_examples()) {
    return fmt::format("{} of up to {} tokens, packed into micro-batches of up to {} tokens",
                       count_of(global_batch_size(job), "example"), plan.sequence_length(),
                       int64_t{plan.micro_batch_size()} * plan.sequence_length());
  }
  if (task_of(job).trains) {
    const bool may_grow = largest_micro_batch(plan) > plan.micro_batch_size();
    const std::string steps =
        fmt::format("{} with micro-batches of up to {}",
                    count_of(plan.micro_batches(), "gradient accumulation step"), plan.micro_batch_size());
    return fmt::format(
        "{} of {} tokens; each replica runs {}{}", count_of(global_batch_size(job), "sequence"),
        plan.sequence_length(), steps,
        may_grow ? fmt::format(", with the memory for dynamic batching to try {}", largest_micro_batch(plan))
                 : "");
  }
  const std::string parts =
      fmt::format("{} of up to {}", count_of(plan.micro_batches(), "micro-batch"), plan.micro_batch_size());
  return fmt::format("sequences of up to {} tokens; each replica runs {}{}", plan.sequence_length(), parts,
                     task_of(job).uses_kv_cache ? ", whose KV cache is among the activations" : "");
}

std::string schedule_text(v1::Schedule schedule, int virtual_stages) {
  return name_of(schedule) + (virtual_stages > 1 ? fmt::format(" × {}", virtual_stages) : "");
}

std::string seconds_text(double seconds) {
  return seconds < 1 ? fmt::format("{:.3g} ms", 1e3 * seconds) : fmt::format("{:.2f} s", seconds);
}

std::string attention_text(const v1::Plan& plan, const v1::Job& job) {
  std::string text = "fused, by cuDNN";
  if (!uses_cudnn(plan)) {
    text = "chunked, which is several times slower, since " + why_chunked(plan);
  } else if (task_of(job).trains) {
    text += plan.is_nondeterministic() ? ", not deterministic" : ", deterministic";
    const int64_t block = plan_backward(attention_problems(plan).front()).block;
    if (block < plan.sequence_length()) text += fmt::format(", in blocks of {} tokens", block);
  }
  const StepCost cost = predict_step(job, plan);
  return fmt::format("{}; a workspace of {}, and a predicted {:.0f}% of the time", text,
                     format_size(attention_scratch_bytes(plan)),
                     100 * cost.parts[StepCost::kAttention] / cost.seconds());
}

const char* checkpointing_text(Checkpointing checkpointing) {
  switch (checkpointing) {
    case Checkpointing::kNone: return "no activation checkpointing";
    case Checkpointing::kSelective: return "selective activation checkpointing";
    case Checkpointing::kFull: return "full activation checkpointing";
    case Checkpointing::kOffload: break;
  }
  return "full activation checkpointing and activation offload";
}

std::string heads_text(const v1::Architecture& model) {
  return count_of(model.heads(), "head") +
         (model.kv_heads() < model.heads()
              ? fmt::format(" (GQA with {})", count_of(model.kv_heads(), "KV head"))
              : "");
}

int64_t base_parameter_count(v1::Architecture model) {
  model.clear_adapters();
  return ModelSpec(model).parameter_count();
}

std::string experts_text(v1::Architecture model) {
  model.clear_adapters();
  const ModelSpec spec(model);
  const v1::Experts& experts = model.experts();
  return fmt::format("{} in each of {}, and a token uses {}: {} active parameters", experts.count(),
                     count_of(spec.sparse_layers(), "layer"), experts.per_token(),
                     format_count(spec.active_parameter_count()));
}

std::string lora_text(const v1::Plan& plan) {
  const v1::Architecture& model = plan.architecture();
  const int64_t count = ModelSpec(model).trained_parameter_count();
  return fmt::format("rank {} on {}; {} {} parameters ({:.2f}%), with the others frozen in {}",
                     model.adapters().rank(), join(adapted_module_names(model), ", "),
                     mode_of(plan) == Mode::kTraining ? "trains" : "adds", format_count(count),
                     100.0 * count / base_parameter_count(model), torch_name_of(frozen_dtype(plan)));
}

// Empty if only the mesh divides anything.
std::string sharding_text(const v1::Plan& plan) {
  constexpr std::array kSharded = {"optimizer state", "optimizer state and gradients",
                                   "optimizer state, gradients and weights"};
  std::vector<std::string> parts;
  if (shards_optimizer(plan)) {
    parts.push_back(fmt::format(
        "ZeRO-{}: {} over {} ranks{}", zero_stage(plan), kSharded.at(zero_stage(plan) - 1), zero_shards(plan),
        zero_copies(plan) > 1 ? fmt::format(", in {} copies (HSDP)", zero_copies(plan)) : ""));
  }
  if (expert_ranks(plan) > 1) {
    parts.push_back(fmt::format("{} of each layer on a replica",
                                count_of(plan.architecture().experts().count() / plan.ep(), "expert")));
  }
  if (plan.sequence_parallel()) parts.emplace_back("sequence parallelism");
  if (kv_head_copies(plan) > 1)
    parts.push_back(fmt::format("each KV head on {} TP ranks", kv_head_copies(plan)));
  return join(parts, "; ");
}

void describe_forecast(const v1::Plan& plan, const v1::Job& job, Rows& summary) {
  const v1::Forecast& forecast = plan.forecast();
  // Examples may be shorter than the longest sequence.
  const char* at_most = job.data().has_examples() ? "at most " : "";
  std::string speed = fmt::format("{} tokens/s", format_count(std::llround(forecast.tokens_per_second())));
  if (forecast.flops_utilisation() > 0)
    speed += fmt::format(" ({:.0f}% MFU)", 100 * forecast.flops_utilisation());
  speed += fmt::format(", {}{} a step", at_most, seconds_text(plan.step_seconds()));
  if (const int64_t steps = training_steps(job); steps > 0)
    speed +=
        fmt::format(" and {} for {}", format_duration(steps * plan.step_seconds()), count_of(steps, "step"));
  summary.push_back(
      {"predicted", speed + (is_on_gpus(plan) ? "; from data sheets, not measured" : "; for a typical CPU")});
  summary.push_back({"checkpoint", format_size(forecast.checkpoint_bytes())});
  summary.push_back(
      {"host memory",
       fmt::format("a node of {} needs {}; up to {} more is optional, for snapshots and background saves",
                   count_of(forecast.ranks_per_node(), "rank"),
                   forecast.required_host_bytes() > 0 ? format_size(forecast.required_host_bytes())
                                                      : "none for the model",
                   format_size(forecast.optional_host_bytes()))});
}

void describe_step(const v1::Plan& plan, Rows& summary) {
  summary.push_back({"schedule", fmt::format("{}; a pipeline bubble of {:.0f}%",
                                             schedule_text(plan.schedule(), virtual_stages(plan)),
                                             100 * plan.bubble_fraction())});
  std::string memory = fmt::format("{} (memory.strategy: {})", checkpointing_text(checkpointing_of(plan)),
                                   name_of(plan.strategy()));

  if (plan.offload() != v1::OFFLOAD_NONE)
    memory += plan.offload() == v1::OFFLOAD_CPU ? "; optimizer offload to host memory"
                                                : "; optimizer offload to disk";
  int64_t disk = 0;
  for (const v1::Stage& stage : plan.stages()) disk = std::max(disk, stage.memory().disk());
  if (disk > 0) memory += fmt::format("; a rank takes up to {} of disk", format_size(disk));
  summary.push_back({"memory", memory});
}

std::string stage_table(const v1::Plan& plan) {
  Rows rows = {{"STAGE", "RANKS", "LAYERS", "PARAMETERS", "GRADIENTS", "OPTIMIZER", "ACTIVATIONS",
                "TOTAL/RANK", "HOST COPIES"}};
  for (int stage = 0; stage < plan.pp(); ++stage) {
    const v1::Memory& memory = plan.stages(stage).memory();
    std::vector<Range> layers;
    for (const ModelChunk& each : chunks_of(plan, stage)) layers.push_back(each.layers);
    rows.push_back({to_string(stage), ranks_of_stage(Mesh::of(plan), stage), runs_text(layers),
                    format_size(memory.parameters()), format_size(memory.gradients()),
                    format_size(memory.optimizer()), format_size(memory.activations()),
                    format_size(memory.total()), format_size(memory.host())});
  }
  return table(rows);
}

char mark_of(Pass pass) {
  if (pass.kind == Pass::kWeightGradient) return 'w';
  return static_cast<char>((pass.kind == Pass::kForward ? '0' : 'A') + pass.micro_batch % 10);
}

std::string draw_schedule(const v1::Plan& plan) {
  const Playback step = play_step(plan, programs_of(plan));
  std::string text = "\nTime runs to the right. 0-9: a micro-batch's forward pass; A-J: its backward pass; ";
  text += splits_backward(plan.schedule()) ? "w: weight gradients; .: idle\n" : ".: idle\n";
  for (size_t stage = 0; stage < std::min(step.stages.size(), kMostStagesDrawn); ++stage) {
    std::string line(step.end, '.');
    for (const auto& [pass, start] : step.stages[stage])
      line.replace(start, pass.duration(), pass.duration(), mark_of(pass));
    if (step.end > kMostColumnsDrawn)
      line.replace(kMostColumnsDrawn / 2, step.end - kMostColumnsDrawn, " ~ ");
    text += fmt::format("stage {:<2} {}\n", stage, line);
  }
  if (step.stages.size() > kMostStagesDrawn)
    text += fmt::format("and {} more\n", step.stages.size() - kMostStagesDrawn);
  return text;
}

std::string candidate_table(const v1::Plan& plan) {
  Rows rows = {{"DP", "TP", "PP", "CP", "ZERO", "SCHEDULE", "MICRO-BATCH", "STRATEGY", "PREDICTED STEP",
                "MEMORY", "VERDICT"}};
  for (const v1::Candidate& each : plan.candidates()) {
    const v1::Parallel& layout = each.parallel();
    const std::string offload =
        each.offload() != v1::OFFLOAD_NONE ? fmt::format(", offload {}", name_of(each.offload())) : "";
    rows.push_back({to_string(layout.dp()) + (layout.ep() > 1 ? fmt::format(" (ep {})", layout.ep()) : ""),
                    to_string(layout.tp()) + (layout.sequence_parallel() ? " (SP)" : ""),
                    to_string(layout.pp()), to_string(std::max(1, layout.cp())),
                    to_string(layout.zero()) +
                        (layout.zero_group() != 0 ? fmt::format(" (groups of {})", layout.zero_group()) : ""),
                    layout.pp() > 1 ? schedule_text(layout.schedule(), layout.virtual_stages()) : "-",
                    to_string(each.micro_batch_size()), name_of(each.strategy()) + offload,
                    seconds_text(each.step_seconds()), format_size(each.memory_bytes()), each.verdict()});
  }
  return "\n" + table(rows);
}

}  // namespace

std::string layout_text(const v1::Plan& plan, v1::Task task) {
  const Mesh mesh = Mesh::of(plan);
  return fmt::format("{} = {},{} on {}", mesh.to_string(), count_of(mesh.size(), "rank"),
                     task_of(task).runs_user_program ? "" : fmt::format(" in {}", precision_name(plan)),
                     is_on_gpus(plan) ? "GPUs" : "CPUs");
}

std::string to_text(const v1::Plan& plan, const v1::Job& job) {
  if (task_of(job).runs_user_program) {
    return table({{"command", join({job.command().words().begin(), job.command().words().end()}, " ")},
                  {"workdir", job.command().workdir()},
                  {"layout", layout_text(plan, job.task())}});
  }
  if (!plan.has_architecture()) {
    return table(
        {{"task", fmt::format("collectives of up to {}", format_size(job.collectives().max_bytes()))},
         {"layout", layout_text(plan, job.task())},
         {"output", job.output()}});
  }
  const v1::Architecture& model = plan.architecture();
  Rows summary = {
      {"model", fmt::format("{}, {} parameters: {}, hidden size {}, {}, vocabulary {}", title_of(model),
                            format_count(base_parameter_count(model)), count_of(model.layers(), "layer"),
                            model.hidden_size(), heads_text(model), model.vocab_size())},
      {"layout", layout_text(plan, job.task())},
      {"batch", batch_text(plan, job)}};
  if (has_frozen_weights(plan)) summary.insert(summary.begin() + 1, {"LoRA", lora_text(plan)});
  if (model.has_experts()) summary.insert(summary.begin() + 1, {"experts", experts_text(model)});
  if (const GpuModel* gpu = find_gpu_model(job.hardware().gpu()))
    summary.push_back({"hardware", fmt::format("{}, with {} GB", gpu->name, gpu->memory_gb)});
  if (is_on_gpus(plan) && !task_of(job).uses_kv_cache)
    summary.push_back({"attention", attention_text(plan, job)});
  if (const std::string sharding = sharding_text(plan); !sharding.empty())
    summary.push_back({"sharding", sharding});
  if (task_of(job).trains) describe_step(plan, summary);
  if (plan.has_forecast()) describe_forecast(plan, job, summary);
  summary.push_back({"output", job.output()});
  return table(summary) + "\n" + stage_table(plan);
}

std::string explain(const v1::Plan& plan) {
  const bool has_pipeline = task_of(plan.task()).trains && plan.pp() > 1;
  return (has_pipeline ? draw_schedule(plan) : "") + (plan.candidates().empty() ? "" : candidate_table(plan));
}

}  // namespace tlcoord
