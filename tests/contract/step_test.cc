// Properties of a training step that a job's outputs do not show.

#include <cmath>
#include <map>

#include "common/plan/planner.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "worker/engine/train/step_runner.h"

namespace tlcoord::test {
namespace {

// Of every three samples, the first counts 3 targets, the second 30 and the third none.
class MaskedSamples final : public SampleSource {
 public:
  void fill(int64_t position, std::span<int32_t> inputs, std::span<int32_t> targets) override {
    const std::array<size_t, 3> counted = {3, 30, 0};
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = static_cast<int32_t>((position * 31 + i * i) % 257);
      targets[i] = i < counted[position % 3] ? static_cast<int32_t>(256 - i * 7 % 5 * 60) : kIgnoredTarget;
    }
  }
};

struct RankOutcome {
  std::vector<StepResult> steps;
  std::map<std::string, std::vector<float>> weights;  // by tensor and box
  int64_t allocated_bytes = 0;
};

std::vector<RankOutcome> train_three_steps(std::vector<std::string> overrides) {
  overrides.insert(overrides.begin(), {"model.config.n_positions=32", "train.global_batch_size=3"});
  const v1::Job job = small_job(overrides);
  const v1::Plan plan = plan_job(job);
  const Mesh mesh = Mesh::of(plan);
  std::vector<RankOutcome> outcomes = on_ranks(mesh.size(), [&](int rank, Device& device,
                                                                const Connect& connect) {
    Groups groups(plan, rank, device, connect);
    Parameters parameters(device, lay_out_parameters(plan, mesh.coordinate_of(rank)));
    parameters.load(Role::kWeight, random_weights(0));
    StepRunner runner(job, plan, device, groups, parameters);
    MaskedSamples samples;
    RankOutcome outcome{.allocated_bytes = parameters.bytes() + runner.activation_bytes()};
    for (int step = 1; step <= 3; ++step)
      outcome.steps.push_back(runner.train(samples, step, {.stop = step == 2 && rank == mesh.size() - 1}));
    for (const Piece& piece : parameters.layout().pieces) {
      outcome
          .weights[fmt::format("{} {} {}", piece.tensor.name, piece.box.rows.begin, piece.box.cols.begin)] =
          Buffers(device).read(parameters.state(piece, Role::kWeight));
    }
    return outcome;
  });
  for (int rank = 0; rank < mesh.size(); ++rank)
    CHECK(outcomes[rank].allocated_bytes == plan.stages(mesh.coordinate_of(rank).pp).memory().total());
  return outcomes;
}

}  // namespace

TEST_CASE("micro-batches with 3, 30 and 0 counted tokens are weighted by the step's count") {
  const std::vector<StepResult> whole = train_three_steps({})[0].steps;
  CHECK(whole[0].tokens == 33);
  CHECK_THAT(whole[0].loss(), near(std::log(257), 0.02));
  for (const char* layout : {"parallel={}", "parallel={dp: 3}", "parallel={tp: 2, pp: 2}"}) {
    const std::vector<StepResult> cut = train_three_steps({"train.micro_batch_size=1", layout})[0].steps;
    for (size_t step = 0; step < whole.size(); ++step) {
      CHECK_THAT(cut[step].loss(), near(whole[step].loss(), 1e-5));
      CHECK_THAT(cut[step].gradient_norm, near(whole[step].gradient_norm, 1e-5));
    }
  }
}

TEST_CASE("all copies of a weight stay bit-equal, and all ranks see the same step") {
  const std::vector<RankOutcome> ranks =
      train_three_steps({"parallel={dp: 3, tp: 2, pp: 2}", "communication.bucket_size=2KiB"});
  std::map<std::string, std::vector<float>> first_copies;
  int copies_of_embedding = 0;
  for (const RankOutcome& rank : ranks) {
    for (const auto& [name, values] : rank.weights) {
      INFO(name);
      REQUIRE((first_copies.emplace(name, values).first->second == values));
    }
    copies_of_embedding += rank.weights.contains("tokens.weight 0 0") ? 1 : 0;
    CHECK(rank.steps[2].gradient_norm == ranks[0].steps[2].gradient_norm);
    CHECK((!rank.steps[0].votes.stop && rank.steps[1].votes.stop));
  }
  CHECK(copies_of_embedding == 6);
}

TEST_CASE("a vocabulary too large for one block of logits gives the same step") {
  const std::vector<std::string> model = {
      "model.config={vocab_size: 300000, n_positions: 50, n_embd: 4, n_layer: 1, n_head: 1}"};
  const StepResult in_blocks =
      train_three_steps(model)[0].steps[2];  // 150 tokens, of which the head takes 75 at a time
  const StepResult whole = train_three_steps({model[0], "train.micro_batch_size=1"})[0].steps[2];
  CHECK_THAT(in_blocks.loss(), near(whole.loss(), 1e-5));
  CHECK_THAT(in_blocks.gradient_norm, near(whole.gradient_norm, 1e-5));
}

}  // namespace tlcoord::test
