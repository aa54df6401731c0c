// Sharing over hours and days.
#include <random>

#include "common/base/text.h"
#include "tests/sim/queue_world.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {
namespace {

using namespace std::chrono_literals;
using Hours = std::chrono::duration<double, std::chrono::hours::period>;

class Draws {
 public:
  explicit Draws(uint64_t seed) : random_(seed) {}

  int below(int limit) { return static_cast<int>(random_() % limit); }
  double fraction() { return static_cast<double>(random_() >> 11) * 0x1p-53; }
  // Evenly on a logarithmic scale.
  Milliseconds between(Milliseconds least, Milliseconds most) {
    return Milliseconds(
        std::llround(least.count() * std::pow(1.0 * most.count() / least.count(), fraction())));
  }

 private:
  std::mt19937_64 random_;
};

void for_each_seed(const std::function<void(Draws&)>& run) {
  const int64_t first = setting("TL_SIM_FIRST", 0);
  for (int64_t seed = first; seed < first + setting("TL_SIM_COUNT", 300); ++seed) {
    INFO("replay with TL_SIM_FIRST=" << seed << " TL_SIM_COUNT=1");
    Draws draws(seed);
    run(draws);
  }
}

// Five owners' 2,000 jobs, for 128 GPUs.
std::vector<QueuedJob> generate_week(Draws& draws) {
  struct Habit {
    const char* owner;
    int bursts;
    int jobs_in_burst;
    std::vector<int> sizes;
    Milliseconds shortest;
    Milliseconds longest;
    int percent_restartable;
    int priority;
  };
  const std::vector<Habit> habits = {{"sweeps", 10, 120, {1, 1, 2}, 1h, 10h, 90, 0},
                                     {"pretraining", 10, 1, {16, 32}, 10h, 40h, 100, 0},
                                     {"fine-tuning", 190, 1, {4, 8}, 1h, 8h, 70, 0},
                                     {"debugging", 500, 1, {1, 1, 2}, 5min, 1h, 0, 0},
                                     {"evaluation", 100, 1, {1, 8}, 10min, 1h, 0, 1}};
  std::vector<QueuedJob> jobs;
  for (const Habit& habit : habits) {
    for (int burst = 0; burst < habit.bursts; ++burst) {
      const Milliseconds arrival(std::llround(draws.fraction() * Milliseconds(7 * 24h).count()));
      for (int count = 0; count < habit.jobs_in_burst; ++count) {
        jobs.push_back({.owner = habit.owner,
                        .arrival = arrival,
                        .length = draws.between(habit.shortest, habit.longest),
                        .gpus = habit.sizes[draws.below(static_cast<int>(habit.sizes.size()))],
                        .priority = habit.priority,
                        .is_restartable = draws.below(100) < habit.percent_restartable});
      }
    }
  }
  std::ranges::stable_sort(jobs, {}, &QueuedJob::arrival);
  return jobs;
}

// Over several weeks.
struct Tally {
  std::map<std::string, std::vector<double>> waits;  // in hours, by owner
  double gpu_seconds = 0;
  double gpu_seconds_in_week = 0;
  double offered_gpu_seconds = 0;  // in the week
  int preemptions = 0;

  void add(const std::vector<QueuedJob>& jobs, const std::vector<JobOutcome>& outcomes, int gpus) {
    for (size_t index = 0; index < jobs.size(); ++index) {
      waits[jobs[index].owner].push_back(
          Hours(outcomes[index].end - jobs[index].arrival - jobs[index].length).count());
      gpu_seconds += outcomes[index].gpu_seconds;
      gpu_seconds_in_week += outcomes[index].gpu_seconds_in_time;
      preemptions += outcomes[index].preemptions;
    }
    offered_gpu_seconds += gpus * to_seconds(jobs.back().arrival);
  }

  void print(const char* policy, int weeks) {
    fmt::print("| {} | {:.1f}% | {} |", policy, 100 * gpu_seconds_in_week / offered_gpu_seconds,
               preemptions / weeks);
    for (auto& [owner, hours] : waits) {
      std::ranges::sort(hours);
      fmt::print(" {:.2f} / {:.1f} |", hours[hours.size() / 2], hours[hours.size() * 95 / 100]);
    }
    fmt::print("\n");
  }
};

}  // namespace

TEST_CASE("the queue keeps its rules under priorities, quotas and elastic jobs") {
  int preemptions = 0;
  for_each_seed([&](Draws& draws) {
    const int nodes = 2 + draws.below(2);
    std::vector<QueuedJob> jobs(10 + draws.below(15));
    Milliseconds arrival{};
    for (QueuedJob& job : jobs) {
      arrival += draws.between(1s, 40min);
      job = {.owner = std::string(1, static_cast<char>('a' + draws.below(3))),
             .arrival = arrival,
             .length = draws.between(1min, 3h),
             .gpus = 1 << draws.below(3),
             .priority = draws.below(3) / 2,
             .is_restartable = draws.below(3) > 0};
      if (draws.below(6) == 0) job.least_gpus = 1;
      if (job.gpus > 2 && job.owner == "a") job.is_restartable = true;  // or it could never run
    }
    for (const JobOutcome& outcome : QueueWorld(nodes, 2 << draws.below(2), {{"a", 2}, {"b", 4}}).run(jobs))
      preemptions += outcome.preemptions;
  });
  CHECK(preemptions > 0);
}

// The heavy owner always has the most recent use, and the others always have small jobs waiting.
TEST_CASE("within a priority nothing starves") {
  constexpr Milliseconds kLongestJob = 2h;
  for_each_seed([&](Draws& draws) {
    std::vector<QueuedJob> jobs = {{.owner = "heavy", .length = 40h, .gpus = 2}};
    for (Milliseconds arrival{}; arrival < 20h; arrival += draws.between(20min, 40min))
      jobs.push_back({.owner = fmt::format("light {}", draws.below(2) == 0 ? jobs.size() : 0),
                      .arrival = arrival,
                      .length = draws.between(90min, kLongestJob),
                      .is_restartable = draws.below(2) == 0});
    const size_t index = 10 + draws.below(5);
    jobs[index] = {.owner = "heavy", .arrival = jobs[index].arrival, .length = 1h, .gpus = 2};
    const Milliseconds wait = QueueWorld(2, 2, {}).run(jobs)[index].first_start - jobs[index].arrival;
    // After six hours, only those that were first in their owner's line before it still go first.
    REQUIRE(wait < 6h + static_cast<int>(index) * kLongestJob / 2);
  });
}

// scripts/bench sharing. The peer is the same core with one owner and no preemption: by priority, and then by
// age.
TEST_CASE("a week of five owners' jobs", "[.]") {
  constexpr int kWeeks = 5;
  constexpr int kNodes = 16;
  constexpr int kGpusPerNode = 8;
  Tally first_come;
  Tally fair;
  Tally with_quotas;
  for (int week = 0; week < kWeeks; ++week) {
    Draws draws(week);
    const std::vector<QueuedJob> jobs = generate_week(draws);
    std::vector<QueuedJob> alike = jobs;
    for (QueuedJob& job : alike) {
      job.owner = "all";
      job.is_restartable = false;
    }
    first_come.add(jobs, QueueWorld(kNodes, kGpusPerNode, {}).run(alike), kNodes * kGpusPerNode);
    fair.add(jobs, QueueWorld(kNodes, kGpusPerNode, {}).run(jobs), kNodes * kGpusPerNode);
    const Quotas quotas = {
        {"sweeps", 40}, {"pretraining", 32}, {"fine-tuning", 32}, {"debugging", 8}, {"evaluation", 16}};
    with_quotas.add(jobs, QueueWorld(kNodes, kGpusPerNode, quotas).run(jobs), kNodes * kGpusPerNode);
  }
  fmt::print("The jobs ask for {:.0f}% of the week's GPU time.\n",
             100 * fair.gpu_seconds / fair.offered_gpu_seconds);
  fmt::print(
      "Each owner's median and 95th percentile of the hours that a job did not compute:\n\n| Policy | "
      "Utilisation | Preemptions a week |");
  for (const auto& [owner, hours] : fair.waits) fmt::print(" {} |", owner);
  fmt::print("\n|---|--:|--:|--:|--:|--:|--:|--:|\n");
  first_come.print("By priority and age", kWeeks);
  fair.print("Fair share and preemption", kWeeks);
  with_quotas.print("With quotas too", kWeeks);
  CHECK(fair.gpu_seconds == Approx(first_come.gpu_seconds));
}

}  // namespace tlcoord::test
