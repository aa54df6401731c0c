// `scripts/bench chaos` is the last test here with more faults. TL_CHAOS_SEED picks them; their timing is the
// machine's.

#include <numeric>
#include <random>
#include <thread>

#include "tests/support/network.h"
#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

constexpr int kHosts = 3;  // the job needs two
constexpr int kLongestOutageMs = 2500;
constexpr double kSecondsToShow = 3;  // three heartbeat timeouts

enum Fault {
  kKillRank,
  kStopRank,
  kKillWorker,
  kStopWorker,
  kKillCoordinator,
  kStopCoordinator,
  kPartition,
  kFaultCount
};

constexpr std::array<const char*, kFaultCount> kFaultNames = {
    "a killed rank",        "a suspended rank",        "a killed worker", "a suspended worker",
    "a killed coordinator", "a suspended coordinator", "a partition"};

double unix_seconds() { return to_seconds(std::chrono::system_clock::now().time_since_epoch()); }

class Chaos {
 public:
  explicit Chaos(bool with_partitions)
      : random_(setting("TL_CHAOS_SEED", 1)),
        network_(with_partitions ? std::optional<PrivateNetwork>(kHosts) : std::nullopt),
        cluster_({"--heartbeat-interval", "100ms", "--heartbeat-timeout", "1s"}, {},
                 fmt::format("{}:0", network_ ? PrivateNetwork::kBridgeAddress : "127.0.0.1")) {
    for (int host = 0; host < kHosts; ++host) start_worker(host);
  }

  TestCluster& cluster() { return cluster_; }
  const std::map<double, int>& strikes() const { return strikes_; }
  int below(int limit) { return static_cast<int>(random_() % limit); }
  void let_time_pass(int most_ms) { std::this_thread::sleep_for(Milliseconds(below(most_ms))); }

  // Every kind comes once before any comes again. It strikes one of the job's ranks or nodes.
  void strike(const std::string& job) {
    if (deck_.empty()) {
      deck_.resize(network_ ? kFaultCount : kPartition);
      std::iota(deck_.begin(), deck_.end(), 0);
      std::shuffle(deck_.begin(), deck_.end(), random_);
    }
    const int fault = deck_.back();
    deck_.pop_back();
    const int number = below(8);
    Json rank;
    eventually("a rank to strike", [&] {
      const Json status = cluster_.status(job);
      if (status["state"] == "failed") FAIL(status.dump(1));
      rank = status["ranks"][number];
      return rank["state"] == "running" || (rank["state"] == "starting" && !rank["pid"].is_null());
    });
    const std::string node = rank["node"];
    strikes_[unix_seconds()] = fault;
    if (fault == kKillRank) kill(rank["pid"], SIGKILL);
    if (fault == kStopRank) suspend_for_a_while(rank["pid"]);
    if (fault == kStopWorker) suspend_for_a_while(cluster_.worker(node).pid());
    if (fault == kStopCoordinator) suspend_for_a_while(cluster_.coordinator().pid());
    if (fault == kKillWorker)
      outage([&] { cluster_.worker(node).signal(SIGKILL); }, [&] { start_worker(std::stoi(node)); });
    if (fault == kKillCoordinator)
      outage([&] { cluster_.coordinator().signal(SIGKILL); }, [&] { cluster_.start_coordinator(); });
    if (fault == kPartition)
      outage([&] { PrivateNetwork::set_link(std::stoi(node), false); },
             [&] { PrivateNetwork::set_link(std::stoi(node), true); });
  }

 private:
  void start_worker(int host) {
    const auto start = [&] { cluster_.start_worker(std::to_string(host), 4); };
    if (network_) {
      network_->on_host(host, start);
    } else {
      start();
    }
  }

  void outage(const std::function<void()>& begin, const std::function<void()>& end) {
    begin();
    let_time_pass(kLongestOutageMs);
    end();
  }

  void suspend_for_a_while(pid_t pid) {
    outage([&] { kill(pid, SIGSTOP); },
           [&] {
             if (process_state(pid) == 'T') kill(pid, SIGCONT);
           });
  }

  std::mt19937_64 random_;
  std::optional<PrivateNetwork> network_;
  TestCluster cluster_;
  std::vector<int> deck_;
  std::map<double, int> strikes_;  // faults, by Unix time
};

// Useful time is the steps that count, at the median step's time. A long gap between two of them is put down
// to the latest fault, and the rest of the time to steps that were slower than the median.
void report_time(const JobFolder& job, const std::map<double, int>& strikes, double until) {
  constexpr double kLongGapInSteps = 5;
  std::vector<Json> lines = job.metrics();
  std::erase_if(lines, [&](const Json& line) { return line["time"] > until; });
  std::vector<double> seconds;
  for (const Json& line : lines) seconds.push_back(line["step_seconds"]);
  std::sort(seconds.begin(), seconds.end());
  const double median = seconds[seconds.size() / 2];
  const double total = lines.back()["time"].get<double>() - job.lines()[0]["time"].get<double>();
  std::map<std::string, double> lost;
  for (size_t index = 1; index < lines.size(); ++index) {
    const double end = lines[index]["time"];
    const double gap = end - lines[index - 1]["time"].get<double>();
    const auto next_strike = strikes.upper_bound(end);
    const bool is_outage = gap > kLongGapInSteps * median && next_strike != strikes.begin();
    lost[is_outage ? kFaultNames.at(std::prev(next_strike)->second) : "slow steps"] += gap - median;
  }
  fmt::print("{:.0f}% of {:.0f} s was useful\n", 100 * median * (std::ssize(lines) - 1) / total, total);
  for (const auto& [cause, time] : lost) fmt::print("{:.1f}% was lost to {}\n", 100 * time / total, cause);
}

void train_under_faults(bool with_partitions) {
  const int64_t faults = setting("TL_CHAOS_FAULTS", with_partitions ? kFaultCount : kPartition);
  Chaos chaos(with_partitions);
  const JobFolder job;
  const Words settings =
      layout(2, 2, 2,
             {kEndless, "data.shuffle=true", "data.validation=null", "train.optimizer.min_lr=1e-3",
              "fault_tolerance={max_restarts: 10000, checkpoint_every: 100}"});
  const std::string id = chaos.cluster().submit(job, settings);
  require_more_steps(job);
  for (int64_t fault = 0; fault < faults; ++fault) {
    chaos.strike(id);
    if (chaos.below(4) == 0) continue;  // so that some strike during a recovery
    require_more_steps(job);
    chaos.let_time_pass(static_cast<int>(setting("TL_CHAOS_CALM_MS", 300)));
  }
  require_more_steps(job);
  const double faults_ended = unix_seconds();  // the checks below take a core from the job
  // The last fault may yet run into a timeout, and the attempt must pass all steps of earlier ones.
  const double calm_from = unix_seconds() + kSecondsToShow;
  eventually("the job to be calm", [&] {
    const int64_t furthest = job.metrics().back()["step"];
    const Json newest = job.lines().back();
    const Json status = chaos.cluster().status(id);
    return status["state"] == "running" && status["reason"] == "" && newest["time"] > calm_from &&
           newest["attempt"] == status["attempt"] && newest["step"] >= furthest;
  });
  chaos.cluster().call({"cancel", id});
  const Json status = chaos.cluster().finish(id);
  INFO(status.dump(1));
  REQUIRE_THAT(text_of(status["reason"]), has("saved at step"));
  CHECK(status["restarts"] > 0);
  check_as_if_undisturbed(job, settings);
  fmt::print("{} faults, {} restarts, {} steps of which {} were done again\n", faults,
             status["restarts"].get<int>(), job.last_step(), job.lines().size() - job.last_step());
  report_time(job, chaos.strikes(), faults_ended);
}

}  // namespace

TEST_CASE("a job under random kills and pauses ends with the weights of an undisturbed one") {
  train_under_faults(false);
}

TEST_CASE("a job under random faults, network partitions among them, ends with the same weights") {
  if (!PrivateNetwork::enter()) return skip("this system allows no network namespaces");
  train_under_faults(true);
}

}  // namespace tlcoord::test
