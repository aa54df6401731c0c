#include "common/spec/task_checks.h"

#include <set>

#include "common/base/arithmetic.h"
#include "common/base/files.h"
#include "common/base/text.h"
#include "common/model/model_config.h"
#include "common/spec/data_keys.h"
#include "common/spec/job_check.h"
#include "common/spec/job_model.h"
#include "common/spec/model_keys.h"
#include "common/spec/range_check.h"
#include "proto/job/collectives.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxBatch = 1 << 24;

void check_validation_names(const v1::Data& data) {
  constexpr size_t kMaxNameBytes = 100;
  constexpr size_t kMaxSets = 32;
  if (data.validation_names().empty()) return;
  if (data.validation_names_size() != data.validation_size())
    throw JobError("data.validation", "data.validation must name all of its sets or none");
  const std::set<std::string> names(data.validation_names().begin(), data.validation_names().end());
  if (names.size() > kMaxSets)
    throw JobError("data.validation", "data.validation has {} sets, and the limit is {}; join some",
                   names.size(), kMaxSets);
  for (const std::string& name : names) {
    if (!name.empty() && name.size() <= kMaxNameBytes && one_line(name) == name) continue;
    throw JobError("data.validation", "a validation set's name must be one line of 1 to {} bytes",
                   kMaxNameBytes);
  }
}

void check_training_data(const v1::Data& data) {
  if (data.train().empty())
    throw JobError("data.train", "data.train is empty; give a file, a glob or a list");
  if (!data.train_weights().empty() && data.train_weights_size() != data.train_size()) {
    throw JobError("data.train",
                   "only {} of the {} entries of data.train have a weight; give one to each, or to none",
                   data.train_weights_size(), data.train_size());
  }
  for (const double weight : data.train_weights()) {
    if (weight >= 1e-9 && weight <= 1e15) continue;
    throw JobError(
        "data.train",
        "an entry of data.train has the weight {}; give a weight above 0, such as 0.7, or remove the entry",
        weight);
  }
  const double split = data.validation_split();
  check_number("data.validation_split", split, split >= 0 && split < 1, "a fraction below 1, such as 0.05");
  if (split > 0 && !data.validation().empty()) {
    throw JobError("data.validation_split", "data has both validation and validation_split; keep one");
  }
}

// What every task with a model has.
void check_model_task_keys(const v1::Job& job) {
  if (job.model().name().empty() && job.model().path().empty() && job.model().config_json().empty())
    throw JobError("model", "model is missing; give model.name, model.path or model.config");
  check_lora_keys(job);
  check_validation_names(job.data());
  if (!job.model().name().empty()) check_hub_keys(job.model());
  if (!job.model().path().empty()) check_path("model.path", job.model().path());
  for (const std::string& path : job.data().train()) check_path("data.train", path);
  for (const std::string& path : job.data().validation()) check_path("data.validation", path);
  if (job.data().tokenizer() != "auto" && job.data().tokenizer() != "bytes")
    check_path("data.tokenizer", job.data().tokenizer());
  if (!job.data().chat_template().empty()) check_path("data.chat_template", job.data().chat_template());
  check_chat_date("data.chat_date", job.data().chat_date());
  check_range("data.sequence_length", job.data().sequence_length(), 0, 1 << 20);
  check_range("train.micro_batch_size", job.train().micro_batch_size(), 0, kMaxBatch);
}

void check_optimizer(const v1::Optimizer& optimizer) {
  const auto check_not_negative = [](const char* key, double value) {
    check_number(key, value, value >= 0 && value <= 1e38, "0 or more, and fit a 32-bit float");
  };
  check_not_negative("train.optimizer.lr", optimizer.lr());
  check_not_negative("train.optimizer.weight_decay", optimizer.weight_decay());
  check_not_negative("train.optimizer.grad_clip", optimizer.grad_clip());
  for (const double beta : {optimizer.beta1(), optimizer.beta2()}) {
    check_number("train.optimizer.betas", beta, beta >= 0 && beta < 1, "at least 0 and below 1");
  }
  check_number("train.optimizer.eps", optimizer.eps(), optimizer.eps() >= 1e-37 && optimizer.eps() <= 1e38,
               "at least 1e-37");
  check_number("train.optimizer.min_lr", optimizer.min_lr(),
               optimizer.min_lr() >= 0 && optimizer.min_lr() <= optimizer.lr(),
               fmt::format("from 0 to lr, {}", optimizer.lr()));
  check_range("train.optimizer.warmup_steps", optimizer.warmup_steps(), 0, kMaxSteps);
  check_range("train.optimizer.decay_steps", optimizer.decay_steps(), 0, kMaxSteps);
  check_range("train.optimizer.cooldown_steps", optimizer.cooldown_steps(), 0, kMaxSteps);
  for (const double percent : {optimizer.warmup_percent(), optimizer.cooldown_percent()})
    check_number("train.optimizer", percent, percent >= 0 && percent <= 100, "a percentage from 0 to 100");
  if (optimizer.schedule() != v1::RATE_SCHEDULE_WSD &&
      (optimizer.cooldown_steps() > 0 || optimizer.cooldown_percent() > 0)) {
    throw JobError("train.optimizer.cooldown_steps",
                   "train.optimizer.cooldown_steps needs 'schedule: wsd'; add that, or remove it");
  }
}

}  // namespace

void check_training_keys(const v1::Job& job) {
  check_model_task_keys(job);
  if (fs::path(job.output()) / "model" == fs::path(job.model().path())) {
    throw JobError("output", "the export would overwrite model.path, {}; choose another output",
                   job.model().path());
  }
  check_training_data(job.data());
  const v1::Train& train = job.train();
  check_number("train.epochs", train.epochs(), train.epochs() >= 0 && train.epochs() <= 1e6,
               "above 0 and at most 1e6");
  check_range("train.steps", train.steps(), train.epochs() > 0 ? 0 : 1, kMaxSteps);
  check_range("train.global_batch_size", train.global_batch_size(), 1, kMaxBatch);
  check_range("train.validate_every", train.validate_every(), 0, kMaxSteps);
  if (train.validate_every() > 0 && job.data().validation().empty() && job.data().validation_split() == 0) {
    throw JobError(
        "train.validate_every",
        "train.validate_every needs data.validation or data.validation_split; give one or remove the other");
  }
  check_number("train.router_aux_loss", train.router_aux_loss(),
               train.router_aux_loss() >= 0 && train.router_aux_loss() <= 1e6,
               "from 0 to 1e6, such as 0.001");
  check_optimizer(train.optimizer());
}

void check_evaluation_keys(const v1::Job& job) {
  check_model_task_keys(job);
  if (!job.data().train().empty()) check_training_data(job.data());
  if (job.data().validation().empty() && job.data().validation_split() == 0)
    throw JobError("data.validation", "data.validation is empty; give a file, a glob or a list");
}

void check_generation_keys(const v1::Job& job) {
  check_model_task_keys(job);
  const v1::Generate& generate = job.generate();
  check_path("generate.prompts", generate.prompts());
  check_range("generate.max_new_tokens", generate.max_new_tokens(), 1, 1 << 20);
  const double temperature = generate.temperature();
  check_number("generate.temperature", temperature,
               temperature == 0 || (temperature >= 1e-6 && temperature <= 1e6), "0, or from 1e-6 to 1e6");
  check_range("generate.top_k", generate.top_k(), 0, INT32_MAX);
  check_number("generate.top_p", generate.top_p(), generate.top_p() > 0 && generate.top_p() <= 1,
               "above 0 and at most 1");
  check_range("generate.max_batch_size", generate.max_batch_size(), 0, 16384);
}

void check_collectives_keys(const v1::Job& job) {
  check_range("collectives.max_size", job.collectives().max_bytes(), 4, int64_t{1} << 30, " bytes");
}

void check_command_keys(const v1::Job& job) {
  const v1::Command& command = job.command();
  if (command.words().empty() || command.words(0).empty())
    throw JobError("command",
                   "command is empty; give a program and its arguments, such as [python, train.py]");
  for (const std::string& word : command.words()) {
    if (word.size() > kMaxVariableBytes || word.find('\0') != std::string::npos)
      throw JobError("command",
                     "an argument has a NUL, or is over Linux's limit of 128 KiB; put it in a file");
  }
  check_path("workdir", command.workdir());
  for (const int code : job.fault_tolerance().fatal_exit_codes())
    check_range("fault_tolerance.fatal_exit_codes", code, 1, 255);
}

void add_training_notices(const v1::Job& job, std::vector<std::string>& notices) {
  for (std::string& notice : parse_model_config(job.model()).notices) notices.push_back(std::move(notice));
  add_lora_notices(job, notices);
  const v1::Train& train = job.train();
  const v1::Optimizer& optimizer = train.optimizer();
  if (optimizer.schedule() == v1::RATE_SCHEDULE_CONSTANT &&
      (optimizer.min_lr() != 0 || optimizer.decay_steps() != train.steps())) {
    notices.emplace_back(
        "min_lr and decay_steps do not apply to the constant schedule; set train.optimizer.schedule");
  }
  if (const int64_t per_replica = ceil_div(train.global_batch_size(), data_parallel_size(job));
      train.micro_batch_size() > per_replica && !job.parallel().is_auto()) {
    notices.push_back(
        fmt::format("a replica has only {} a step, so train.micro_batch_size is lowered to that",
                    count_of(per_replica, "sequence")));
  }
}

void add_generation_notices(const v1::Job& job, std::vector<std::string>& notices) {
  const v1::Generate& generate = job.generate();
  const bool sets_sampling = generate.top_k() > 0 || generate.top_p() < 1 || generate.seed() != 0;
  if (generate.temperature() == 0 && sets_sampling)
    notices.emplace_back("top_k, top_p and seed do not apply to greedy choice; set generate.temperature");
}

}  // namespace tlcoord
