#include "common/spec/foreign_keys.h"

#include "common/base/text.h"
#include "tests/support/catch.h"
#include "tests/support/job_refusal.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

const std::string kJob(kSmallJob);

}  // namespace

TEST_CASE("another trainer's key is answered with ours, wherever it is written") {
  CHECK_THAT(refusal_of(kJob + "learning_rate: 1e-4\n"),
             has("job.yaml:8: unknown key 'learning_rate'; use 'train.optimizer.lr'"));
  CHECK_THAT(refusal_of(kJob + "  gradient_accumulation_steps: 4\n"),
             has("job.yaml:8: unknown key 'train.gradient_accumulation_steps'") &&
                 has("'train.global_batch_size'") && has("'train.micro_batch_size'"));
  CHECK_THAT(refusal_of(kJob, {"num_train_epochs=3"}),
             has("--set num_train_epochs=3: ") && has("use 'train.epochs'"));
  for (const char* section : {"train.optimizer", "data", "model", "model.config", "memory", "generate"}) {
    CHECK_THAT(refusal_of(kJob, {fmt::format("{}.max_grad_norm=1", section)}),
               has("use 'train.optimizer.grad_clip'"));
  }
}

TEST_CASE("another trainer's keys are each listed once, and every key that they recommend exists") {
  int recommended = 0;
  for (const auto& [names, advice] : foreign_job_keys()) {
    INFO(advice);
    for (const std::string& name : split(names, ' '))
      CHECK_THAT(refusal_of(kJob, {name + "=1"}), has(std::string(advice)));
    const std::vector<std::string> parts = split(advice, '\'');
    REQUIRE(parts.size() % 2 == 1);
    for (size_t quoted = 1; quoted < parts.size(); quoted += 2, ++recommended) {
      std::string setting = parts[quoted];
      if (const size_t colon = setting.find(": "); colon != std::string::npos) {
        CHECK(refusal_of(kJob, {setting.replace(colon, 2, "=")}) == "accepted");
      } else {
        CHECK_THAT(refusal_of(kJob, {setting + "=null"}), !has("unknown key"));
      }
    }
  }
  CHECK(recommended > 40);
}

TEST_CASE("a key in the wrong section is answered with its place") {
  CHECK_THAT(refusal_of(kJob + "weight_decay: 0\n"),
             has("job.yaml:8: unknown key 'weight_decay'; did you mean 'train.optimizer.weight_decay'?"));
  CHECK_THAT(refusal_of(kJob, {"train.gradient_checkpointing=true"}),
             has("did you mean 'memory.gradient_checkpointing'?"));
  CHECK_THAT(refusal_of(kJob, {"train.precision=bf16"}), has("did you mean 'precision' at the top level?"));
  CHECK_THAT(refusal_of(kJob, {"seed=1"}), has("'train.seed' or 'generate.seed'"));
  CHECK_THAT(refusal_of(kJob, {"train.eps=1"}), has("'train.optimizer.eps' or 'train.steps'"));
}

}  // namespace tlcoord::test
