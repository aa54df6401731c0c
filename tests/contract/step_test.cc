// Properties of a training step that a job's outputs do not show.

#include <cmath>
#include <set>

#include <unistd.h>
#include "common/base/hash.h"
#include "tests/contract/trainee.h"

namespace tlcoord::test {

TEST_CASE("micro-batches with 3, 30 and 0 counted tokens are weighted by the step's count", "[step]") {
  const Json whole = train_three_steps({})[0];
  CHECK(whole["steps"][0]["tokens"].get<double>() == 33);
  CHECK_THAT(whole["steps"][0]["loss"].get<double>(), near(std::log(257), 0.02));
  for (const char* layout : {"parallel={}", "parallel={dp: 3}", "parallel={tp: 2, pp: 2}"})
    check_same_steps(train_three_steps({"train.micro_batch_size=1", layout})[0], whole, 1e-5);
}

TEST_CASE("all copies of a weight stay bit-equal, and all ranks see the same step", "[step]") {
  const std::string precision = GENERATE("precision=fp32", "precision=bf16");
  const std::vector<Json> ranks =
      train_three_steps({precision, "parallel={dp: 3, tp: 2, pp: 2}", "communication.bucket_size=2KiB"});
  CHECK(check_copies_agree(ranks).at("tokens.weight 0 0 0") == 6);
  CHECK((ranks[0]["steps"][0]["stop"] == false && ranks[0]["steps"][1]["stop"] == true));
}

TEST_CASE("a vocabulary too large for one block of logits gives the same step") {
  // 150 tokens, of which the head takes 75 at a time.
  const std::string model =
      "model.config={vocab_size: 300000, n_positions: 50, n_embd: 4, n_layer: 1, n_head: 1}";
  check_same_steps(train_three_steps({model})[0], train_three_steps({model, "train.micro_batch_size=1"})[0],
                   1e-5);
}

TEST_CASE("a rank whose collectives end with garbage and no error does not update", "[.][emulated step]") {
  const v1::Job job = job_for({"parallel={dp: 3}"});
  const v1::Plan plan = plan_job(job);
  const std::vector<Json> ranks = on_ranks(3, [&](const TestRank& self) -> Json {
    Trainee rank(job, plan, self);
    rank.train(rank.samples, 1);
    self.store.barrier("stepped", self.rank, 3);
    Json outcome = "left";
    try {
      if (self.rank == 1) rank.train(rank.samples, 2, {.before_update = [&] { outcome = "updated"; }});
    } catch (const PeerError& error) {
      outcome = fmt::format("{}: {}", outcome.get<std::string>(), error.what());
    }
    self.store.exchange({{fmt::format("result/{}", self.rank), outcome.dump()}}, {}, {});
    _exit(0);  // as a failed rank does, without leaving its groups
  });
  CHECK(ranks[1] == "left: a peer left or aborted during the world group's all-gather");
}

TEST_CASE("a step waits for the GPU three times, and allocates nothing", "[.][emulated step]") {
  std::vector<std::string> settings = {"parallel={dp: 2, tp: 2, pp: 2}", "train.micro_batch_size=1"};
  const int variant = GENERATE(0, 1, 2);
  if (variant == 2) settings.front() = "parallel={dp: 2, tp: 2, cp: 2, zero: 3}";
  if (variant == 1)
    settings.insert(settings.end(), {"memory={strategy: extreme, offload: cpu}",
                                     "communication={sync: reduce_scatter, compression: {type: quantize}}"});
  // ZeRO-1 waits once more, to confirm its all-gather of the weights.
  CHECK(waits_and_allocations(settings) == std::vector<std::string>(8, variant == 1 ? "[4,0]" : "[3,0]"));
}

}  // namespace tlcoord::test
