#include "common/spec/task_keys.h"

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/spec/data_keys.h"
#include "common/spec/job_schema.h"
#include "common/spec/model_keys.h"
#include "common/spec/run_length.h"
#include "common/spec/trade_offs.h"
#include "proto/job.proto.h"
#include "proto/job/collectives.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

using Kind = YamlNode::Kind;

// A number of steps, or a percentage of train.steps.
struct StepCount {
  int64_t steps = 0;
  double percent = 0;
};

StepCount read_step_count(const Field& field, StepCount fallback) {
  if (!field) return fallback;
  const std::string text = field.text();
  if (const auto steps = parse_integer(text)) return {.steps = *steps};
  const auto percent =
      text.ends_with('%') ? parse_number(trim(text.substr(0, text.size() - 1))) : std::nullopt;
  if (!percent || *percent < 0 || *percent > 100)
    field.expected("a number of steps, or a percentage such as 3%");
  return {.percent = *percent};
}

void read_optimizer(const Field& field, double default_lr, v1::Optimizer& optimizer) {
  const Section section = job_section(field);
  optimizer.set_lr(section["lr"].number(default_lr));
  optimizer.set_is_lr_default(!section["lr"]);
  const std::vector<Field> betas = section["betas"].items();
  if (section["betas"] && betas.size() != 2) {
    throw JobError(section["betas"].key(), "{} has {}; give two, such as [0.9, 0.95]", section["betas"].key(),
                   count_of(std::ssize(betas), "value"));
  }
  optimizer.set_beta1(betas.empty() ? 0.9 : betas[0].number(0));
  optimizer.set_beta2(betas.empty() ? 0.95 : betas[1].number(0));
  optimizer.set_eps(section["eps"].number(1e-8));
  optimizer.set_weight_decay(section["weight_decay"].number(0.1));
  optimizer.set_grad_clip(section["grad_clip"].number(1.0));
  optimizer.set_schedule(section["schedule"].choice<v1::RateSchedule>());
  const StepCount warmup = read_step_count(section["warmup_steps"], {});
  optimizer.set_warmup_steps(warmup.steps);
  optimizer.set_warmup_percent(warmup.percent);
  const bool is_wsd = optimizer.schedule() == v1::RATE_SCHEDULE_WSD;
  const StepCount cooldown = read_step_count(section["cooldown_steps"], {.percent = is_wsd ? 10.0 : 0.0});
  optimizer.set_cooldown_steps(cooldown.steps);
  optimizer.set_cooldown_percent(cooldown.percent);
  optimizer.set_decay_steps(section["decay_steps"].integer(0));
  if (section["decay_steps"] && optimizer.decay_steps() < 1) section["decay_steps"].expected("at least 1");
  optimizer.set_min_lr(section["min_lr"].number(0));
}

void read_generate(const Section& section, const fs::path& folder, v1::Generate& generate) {
  generate.set_prompts(section["prompts"].required("a JSONL file").path(folder));
  generate.set_max_new_tokens(section["max_new_tokens"].int32(128));
  generate.set_temperature(section["temperature"].number(0));
  generate.set_top_k(section["top_k"].int32(0));
  generate.set_top_p(section["top_p"].number(1));
  generate.set_seed(section["seed"].integer(0));
  generate.set_max_batch_size(section["max_batch_size"].or_auto().positive_or_zero_if_missing());
}

struct ModelSections {
  Section data;
  Section train;
};

// Reads what every task with a model has, and returns the sections in which the task has more to read.
ModelSections read_model_task_keys(const Section& top, const fs::path& folder, v1::Job& job) {
  if (job_section(top["collectives"])["max_size"]) {
    throw JobError("collectives.max_size",
                   "collectives.max_size needs 'task: collectives'; add that, or remove it");
  }
  read_model(top["model"], folder, *job.mutable_model());
  ModelSections sections{.data = job_section(top["data"]), .train = job_section(top["train"])};
  read_data_options(sections.data, folder, *job.mutable_data());
  job.mutable_train()->set_seed(sections.train["seed"].integer(0));
  return sections;
}

int read_micro_batch_size(const Section& train) {
  return train["micro_batch_size"].or_auto().positive_or_zero_if_missing();
}

}  // namespace

void read_training_keys(const Section& top, const fs::path& folder, v1::Job& job) {
  const auto [data, section] = read_model_task_keys(top, folder, job);
  read_training_data(data, folder, *job.mutable_data());
  read_lora(top["lora"], job);
  read_export(top["export"], *job.mutable_export_options());
  v1::Train& train = *job.mutable_train();
  train.set_micro_batch_size(read_micro_batch_size(section));
  train.set_global_batch_size(section["global_batch_size"].int32(32));
  if (section["validate_every"].text() == "epoch")
    section["validate_every"].expected(
        "a number of steps; without it, a run by epochs is validated after each epoch");
  train.set_validate_every(section["validate_every"].positive_or_zero_if_missing());
  train.set_is_nondeterministic(!section["deterministic"].boolean(true));
  train.set_continues_on_other_data(section["on_data_change"].choice({"refuse", "continue"}) == 1);
  if (const Field coefficient = section["router_aux_loss"]) train.set_router_aux_loss(coefficient.number(0));
  read_optimizer(section["optimizer"], default_learning_rate(job), *train.mutable_optimizer());
  read_dynamic_batching(section["dynamic_batching"], *train.mutable_dynamic_batching());
  const double epochs = section["epochs"].number(1);
  if (epochs <= 0) section["epochs"].expected("above 0");
  if (section["steps"]) {
    settle_steps(section["steps"].integer(0), train);
  } else {
    train.set_epochs(epochs);
  }
}

void read_evaluation_keys(const Section& top, const fs::path& folder, v1::Job& job) {
  const auto [data, train] = read_model_task_keys(top, folder, job);
  if (data["validation_split"]) {
    read_training_data(data, folder, *job.mutable_data());
  } else {
    read_validation_data(data["validation"].required(kDataFiles), folder, *job.mutable_data());
  }
  job.mutable_train()->set_micro_batch_size(read_micro_batch_size(train));
}

void read_generation_keys(const Section& top, const fs::path& folder, v1::Job& job) {
  read_model_task_keys(top, folder, job);
  read_generate(job_section(top["generate"]), folder, *job.mutable_generate());
}

// The sections of a training job may stay in the file, so that `--set task=collectives` tests its layout.
void read_collectives_keys(const Section& top, const fs::path& /*folder*/, v1::Job& job) {
  job.mutable_collectives()->set_max_bytes(job_section(top["collectives"])["max_size"].size_bytes(64 << 20));
}

void read_command_keys(const Section& top, const fs::path& folder, v1::Job& job) {
  for (const char* key : {"task", "model", "data", "train", "lora", "collectives"}) {
    if (top[key]) throw JobError(key, "a job with a command has no {}; remove one of the two", key);
  }
  const Field words = top["command"];
  if (words.node()->kind != Kind::kList)
    words.expected("a list, such as [python, train.py], since no shell is involved");
  v1::Command& command = *job.mutable_command();
  for (const Field& word : words.items()) command.add_words(word.text());
  command.set_workdir(top["workdir"] ? top["workdir"].path(folder) : folder.string());
  command.set_role("default");
  if (job.resources().threads_per_rank() == 0) job.mutable_resources()->set_threads_per_rank(1);
}

}  // namespace tlcoord
