// scale_bench FOLDER PID WORKERS QUEUED measures the coordinator whose state folder and process these are.
// scale_bench FOLDER runs a job of 1,000 ranks there, at 500 steps a second, until it is killed.

#include <unistd.h>

#include <cmath>
#include <fstream>

#include "common/base/host.h"
#include "common/base/text.h"
#include "tests/bench/fleet.h"

namespace tlcoord {
namespace {

constexpr double kSecondsToWatch = 10;
constexpr double kSecondsForAStep = 0.1;

std::vector<std::string> stat_of(const std::string& pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + pid + "/stat"), line);
  return split(line, ' ');
}

double cpu_seconds(const std::string& pid) {
  return (std::stod(stat_of(pid).at(13)) + std::stod(stat_of(pid).at(14))) /
         static_cast<double>(sysconf(_SC_CLK_TCK));
}

[[noreturn]] void measure(const fs::path& state, const std::string& pid, int count, int queued) {
  Fleet fleet(state);
  const double join_seconds = fleet.join(count);
  const double delivery_seconds = fleet.start_job(10);

  const double queueing_seconds = fleet.queue_jobs(queued);
  const double cpu_before = cpu_seconds(pid);
  const Time watched = Clock::now();
  v1::FromRank message;
  message.mutable_progress()->set_phase(v1::PHASE_STEP);
  while (seconds_since(watched) < kSecondsToWatch) {
    message.mutable_progress()->set_step(message.progress().step() + 1);
    fleet.report(message);
    fleet.run_for(kSecondsForAStep);
  }
  const double cores = (cpu_seconds(pid) - cpu_before) / seconds_since(watched);

  const v1::JobStatus status = fleet.job_status();
  const bool is_calm =
      status.state() == v1::JOB_STATE_RUNNING && status.attempt() == 0 && status.reason().empty();
  fmt::print("| {} | {} | {} | {:.2f} | {:.3f} | {} | {:.3f} | {} | {} |\n", count, status.world_size(),
             queued, join_seconds, delivery_seconds,
             queued > 0 ? fmt::format("{:.1f}", 1000 * queueing_seconds / queued) : "", cores,
             std::stoll(stat_of(pid).at(23)) * getpagesize() >> 20, is_calm ? "none" : "SOME");
  std::fflush(stdout);
  _exit(is_calm ? kExitOk : kExitFailed);
}

[[noreturn]] void feed_dashboard(const fs::path& state) {
  Fleet fleet(state);
  fleet.join(125);
  fleet.start_job(5);
  v1::FromRank message;
  v1::Progress& progress = *message.mutable_progress();
  progress.set_phase(v1::PHASE_STEP);
  for (int step = 100;; step += 100) {
    progress.set_step(step);
    progress.set_loss(2 + 90 / std::sqrt(step) + std::sin(step) / 20);
    progress.set_tokens_per_second(8e6 + 2e5 * std::cos(step));
    v1::Counters& counters = *progress.mutable_counters();
    counters.set_steps(step);
    counters.set_compute_seconds(0.7 * step);
    counters.set_exposed_seconds(0.1 * step);
    counters.set_bubble_seconds(0.2 * step);
    fleet.report(message);
    fleet.run_for(0.2);
  }
}

}  // namespace
}  // namespace tlcoord

int main(int argc, char** argv) {
  try {
    tlcoord::raise_descriptor_limit();
    if (argc == 2) tlcoord::feed_dashboard(argv[1]);
    if (argc != 5) throw tlcoord::InputError("run it through scripts/bench");
    tlcoord::measure(argv[1], argv[2], std::stoi(argv[3]), std::stoi(argv[4]));
  } catch (const std::exception& error) {
    fmt::print(stderr, "scale_bench: {}\n", error.what());
    return tlcoord::exit_status_for(error);
  }
}
