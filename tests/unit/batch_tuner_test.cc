#include <cmath>

#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"
#include "worker/engine/train/batch_tuner.h"

namespace tlcoord::test {
namespace {

// Where the tuner ends up, if each replica takes its `paces` for a sample and `best_size` is quickest.
BatchPartition settle(std::vector<std::string> settings, const std::vector<double>& paces, double best_size) {
  settings.insert(settings.begin(), {"train.dynamic_batching.enabled=true", "train.global_batch_size=96",
                                     fmt::format("parallel.dp={}", paces.size())});
  const v1::Job job = small_job(settings);
  const v1::Plan plan = plan_job(job);
  BatchTuner tuner(job.train(), plan);
  for (int round = 0; round < 12; ++round) {
    const auto& [shares, size] = tuner.partition();
    const std::vector<int>& all = tuner.partition().shares;
    REQUIRE((std::accumulate(all.begin(), all.end(), 0) == 96 && size <= largest_micro_batch(plan)));
    std::vector<double> seconds;
    for (size_t replica = 0; replica < paces.size(); ++replica) {
      REQUIRE(ceil_div(shares[replica], size) <= most_micro_batches(plan));
      seconds.push_back(shares[replica] * paces[replica]);
    }
    tuner.tune(seconds, 1 / (1 + std::abs(std::log(size / best_size))));
  }
  return tuner.partition();
}

}  // namespace

TEST_CASE("samples move to the quick replicas, but not for a small difference") {
  CHECK(settle({}, {1, 3}, 8).shares == std::vector{72, 24});
  CHECK(settle({}, {1, 1.04, 0.98}, 8).shares == std::vector{32, 32, 32});
  CHECK(settle({"parallel={dp: 3, pp: 2, schedule: gpipe}"}, {1, 1000, 1000}, 1).shares ==
        std::vector{64, 16, 16});
  CHECK(settle({}, {1, 1000}, 8).shares == std::vector{95, 1});
}

TEST_CASE("the micro-batch size climbs to the quickest within its bounds and memory") {
  const std::string start = "train.micro_batch_size=8";
  CHECK(settle({start}, {1}, 2).micro_batch_size == 2);
  CHECK(settle({start}, {1}, 32).micro_batch_size == 32);
  CHECK(settle({start, "train.dynamic_batching.min_micro_batch_size=3"}, {1}, 1).micro_batch_size == 3);
  CHECK(settle({start, "train.dynamic_batching.max_micro_batch_size=20"}, {1}, 90).micro_batch_size == 20);
  const int64_t room =
      peak_memory(plan_job(small_job({"train.global_batch_size=96", "train.micro_batch_size=24"})));
  CHECK(settle({start, fmt::format("resources.max_memory_per_device={}", room)}, {1}, 90).micro_batch_size ==
        24);
}

}  // namespace tlcoord::test
