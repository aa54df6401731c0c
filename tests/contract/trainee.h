#pragma once

#include <dlfcn.h>

#include "common/base/host.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/spec/job_sizes.h"
#include "common/weights/random_weights.h"
#include "proto/job/communication.proto.h"
#include "proto/job/memory.proto.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "worker/engine/train/step_runner.h"

namespace tlcoord::test {

// Of every three samples, the first counts 3 targets, the second 30 and the third none.
class MaskedSamples final : public SampleSource {
 public:
  int64_t count() const override { return 3; }
  uint64_t fingerprint() const override { return 0; }
  bool lengths_vary() const override { return false; }
  int64_t tokens(int64_t /*index*/) const override { return 32; }
  TokenSample read(int64_t index) const override {
    const std::array<int64_t, 3> counted = {3, 30, 0};
    TokenSample sample{.lengths = {32}};
    for (int64_t i = 0; i < 32; ++i) {
      sample.inputs.push_back(static_cast<int32_t>((index * 31 + i * i) % 257));
      sample.targets.push_back(i < counted[index % 3] ? static_cast<int32_t>(256 - i * 7 % 5 * 60)
                                                      : kIgnoredTarget);
    }
    return sample;
  }
};

// One of the counters in tests/emulation/gpu.h.
inline int emulator_count(const char* name) {
  return reinterpret_cast<int (*)()>(dlsym(dlopen(cuda_library_path().c_str(), RTLD_NOW), name))();
}

// One rank, ready to step.
struct Trainee {
  Trainee(const v1::Job& job, const v1::Plan& plan, const TestRank& self,
          const TensorSource& weights = random_weights(0))
      : groups(plan, self.rank, self.rank % 4 < 2 ? "a" : "b", self.device, self.connect),
        bytes_before(self.device.allocated_bytes()),
        state(self.device, plan, self.rank),
        runner(job, plan, self.device, groups, state),
        partition(BatchPartition::evenly(global_batch_size(job), plan)) {
    state.load_frozen(weights);
    state.load(Role::kWeight, weights);
    runner.pipeline().prepare_kernels();
  }

  StepResult train(const SampleSource& source, int64_t step, const StepHooks& hooks = {}) {
    return runner.train(runner.read_batch(source, step, partition), step, hooks);
  }

  Groups groups;
  int64_t bytes_before;
  ModelState state;
  StepRunner runner;
  BatchPartition partition;
  MaskedSamples samples;
};

inline v1::Job job_for(std::vector<std::string> overrides) {
  overrides.insert(overrides.begin(),
                   {"model.config.n_positions=32", "train.global_batch_size=3", "precision=fp32",
                    is_testing_gpu() ? "resources.device=cuda" : "resources.device=cpu"});
  return small_job(overrides);
}

// For each rank, "[W,A]": how often the host waits for the emulated GPU in a step, and how often it
// allocates.
inline std::vector<std::string> waits_and_allocations(const std::vector<std::string>& overrides) {
  const v1::Job job = job_for(overrides);
  const v1::Plan plan = plan_job(job);
  const std::vector<Json> ranks = on_ranks(Mesh::of(plan).size(), [&](const TestRank& self) -> Json {
    Trainee rank(job, plan, self);
    const int waits = emulator_count("emulated_host_waits");
    const int allocations = emulator_count("emulated_allocations");
    rank.train(rank.samples, 1);
    return Json{emulator_count("emulated_host_waits") - waits,
                emulator_count("emulated_allocations") - allocations}
        .dump();
  });
  return {ranks.begin(), ranks.end()};
}

// For each rank: its steps, and the checksums of its weights by tensor and box.
inline std::vector<Json> train_three_steps(const std::vector<std::string>& overrides,
                                           const SampleSource& samples = MaskedSamples(),
                                           const TensorSource& weights = random_weights(0)) {
  const v1::Job job = job_for(overrides);
  const v1::Plan plan = plan_job(job);
  const Mesh mesh = Mesh::of(plan);
  const auto train = [&](const TestRank& self) {
    Trainee rank(job, plan, self, weights);
    Json outcome = {{"bytes", self.device.allocated_bytes() - rank.bytes_before},
                    {"weights", Json::object()}};
    for (int step = 1; step <= 3; ++step) {
      const StepResult result = rank.train(
          samples, step, {.vote = [&] { return Votes{.stop = step == 2 && self.rank == mesh.size() - 1}; }});
      outcome["steps"].push_back({{"loss", result.loss()},
                                  {"norm", result.gradient_norm},
                                  {"tokens", result.tokens},
                                  {"stop", result.votes.stop}});
      if (const auto& routing = result.routing)
        outcome["steps"].back().update({{"aux_loss", routing->aux_loss},
                                        {"max_load", routing->max_expert_load},
                                        {"min_load", routing->min_expert_load}});
    }
    for (const ParameterShard& shard : rank.state.layout().shards) {
      for (const Range part : rank.state.parameters().stored_weights().parts_of(shard.span())) {
        const std::string name = fmt::format("{} {} {} {}", shard.spec.name, shard.box.rows.begin,
                                             shard.box.cols.begin, part.begin - shard.offset);
        outcome["weights"][name] = Buffers(self.device).checksum_of(rank.state.weights(part));
      }
    }
    outcome["sent"] = rank.runner.counters().bytes_communicated();
    return outcome;
  };
  std::vector<Json> outcomes = on_ranks(mesh.size(), train, std::chrono::minutes(2),
                                        static_cast<Algorithm>(plan.communication().algorithm()));
  for (int rank = 0; rank < mesh.size(); ++rank)
    CHECK(outcomes[rank]["bytes"].get<int64_t>() ==
          plan.stages(mesh.coordinate_of(rank)[Axis::kPp]).memory().total());
  return outcomes;
}

inline void check_same_steps(const Json& actual, const Json& expected, double relative) {
  for (size_t step = 0; step < 3; ++step) {
    for (const char* key : {"loss", "norm", "aux_loss", "max_load", "min_load"}) {
      if (!expected["steps"][step].contains(key)) continue;
      INFO(key << " of step " << step + 1);
      CHECK_THAT(actual["steps"][step].at(key).get<double>(), near(expected["steps"][step][key], relative));
    }
  }
}

// Returns how many ranks hold each box.
inline std::map<std::string, int> check_copies_agree(const std::vector<Json>& ranks) {
  std::map<std::string, std::string> first_copies;
  std::map<std::string, int> counts;
  for (const Json& rank : ranks) {
    for (const auto& [name, bits] : rank["weights"].get<std::map<std::string, std::string>>()) {
      INFO(name);
      REQUIRE(first_copies.emplace(name, bits).first->second == bits);
      ++counts[name];
    }
    CHECK(rank["steps"].dump() == ranks[0]["steps"].dump());
  }
  return counts;
}

}  // namespace tlcoord::test
