#include "worker/engine/collectives/collectives_task.h"

#include "common/base/files.h"
#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/output/output_folder.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "proto/attempt.proto.h"
#include "proto/job/collectives.proto.h"
#include "proto/job/communication.proto.h"
#include "worker/engine/collectives/checks.h"

namespace tlcoord {
namespace {

constexpr int64_t kSizeRatio = 16;
constexpr int64_t kBytesToTime = 64 << 20;

// What crosses each link for a byte of buffer, which makes rates comparable between group sizes.
double bus_factor(Collective collective, int members) {
  if (collective == Collective::kBroadcast || collective == Collective::kSendReceive) return 1;
  return (collective == Collective::kAllReduce ? 2.0 : 1.0) * (members - 1) / members;
}

std::string microseconds(double seconds) {
  return seconds < 1e-5 ? fmt::format("{:.1f}", seconds * 1e6)
                        : format_count(static_cast<int64_t>(seconds * 1e6));
}

class CollectivesTask {
 public:
  CollectivesTask(const v1::RankStart& start, Device& device, Groups& groups)
      : start_(start),
        device_(device),
        groups_(groups),
        dtype_(working_dtype(start.plan())),
        memory_(device.allocate(peak_memory(start.plan()))) {}

  void check(const char* name, Communicator& group) {
    const auto require = [&](const std::string& problem) {
      if (!problem.empty())
        throw InputError("in the {} group, {}; suspect this node's hardware, driver or network", name,
                         problem);
    };
    for (const int64_t elements : sizes_for(group)) {
      for (const Collective collective : kCollectives) require(bench(group, elements).check(collective));
    }
    require(bench(group, group.size()).check_barrier());
  }

  // Returns the tables, and leaves the figures in `results`.
  std::string measure(OrderedJson& results) {
    Communicator& world = groups_.world();
    Rows latencies = {{"SIZE"}};
    for (const Collective collective : kCollectives) latencies[0].emplace_back(name_of(collective));
    Rows bandwidths = latencies;
    const auto record = [&](const char* name, int64_t bytes, double seconds, double rate) {
      results.push_back(
          {{"collective", name}, {"bytes", bytes}, {"seconds", seconds}, {"bus_bytes_per_second", rate}});
    };
    for (const int64_t elements : sizes_for(world)) {
      const int64_t bytes = elements * size_of(dtype_);
      for (Rows* rows : {&latencies, &bandwidths}) rows->push_back({format_size(bytes)});
      for (const Collective collective : kCollectives) {
        const double seconds = time(bytes, [&] { bench(world, elements).enqueue(collective); });
        const double rate = static_cast<double>(bytes) * bus_factor(collective, world.size()) / seconds;
        latencies.back().push_back(microseconds(seconds));
        bandwidths.back().push_back(fmt::format("{:.3f}", rate / 1e9));
        record(name_of(collective), bytes, seconds, rate);
      }
    }
    const double barrier = time(1, [&] { world.barrier(device_.compute_stream()); });
    record("barrier", 0, barrier, 0);
    return fmt::format("Latency in microseconds (a barrier takes {})\n{}\nBus bandwidth in GB/s\n{}",
                       microseconds(barrier), table(latencies), table(bandwidths));
  }

 private:
  // In elements, with a whole number for each member.
  std::vector<int64_t> sizes_for(const Communicator& group) const {
    std::vector<int64_t> sizes;
    for (int64_t bytes = start_.job().collectives().max_bytes(); bytes >= 4; bytes /= kSizeRatio) {
      const int64_t elements = std::max<int64_t>(1, bytes / size_of(dtype_) / group.size()) * group.size();
      if (sizes.empty() || elements < sizes.front()) sizes.insert(sizes.begin(), elements);
    }
    return sizes;
  }

  CollectiveBench bench(Communicator& group, int64_t elements) const {
    const Tensor both{memory_.get(), dtype_, 2, elements};
    return {device_, group, both.row_range({0, 1}), both.row_range({1, 2})};
  }

  // Seconds for one call, back to back, on the slowest rank. The checks were the warm-up.
  double time(int64_t bytes, const std::function<void()>& enqueue) {
    const int64_t calls = std::clamp<int64_t>(kBytesToTime / bytes, 3, 20);
    groups_.world().barrier(device_.compute_stream());
    device_.compute_stream().synchronize();
    const Time begin = Clock::now();
    for (int64_t call = 0; call < calls; ++call) enqueue();
    device_.compute_stream().synchronize();
    const std::vector<double> seconds = groups_.gather(seconds_since(begin));
    return *std::max_element(seconds.begin(), seconds.end()) / static_cast<double>(calls);
  }

  const v1::RankStart& start_;
  Device& device_;
  Groups& groups_;
  DType dtype_;
  DeviceMemory memory_;
};

std::string backend_of_world(const v1::RankStart& start) {
  const v1::Communication& settings = start.job().communication();
  if (settings.backend() == v1::BACKEND_PLUG_IN) return settings.plug_in();
  if (is_on_gpus(start.plan())) return "nccl";
  return settings.backend() == v1::BACKEND_AUTO && start.node_count() == 1 ? "shared memory" : "gloo";
}

std::string run(CollectivesTask& task, const v1::RankStart& start, Groups& groups) {
  const fs::path output = start.job().output();
  if (start.rank() == 0) make_folders(output);
  if (start.rank() == 0) require_ours(output, kCollectivesName);
  const int size = groups.world().size();
  task.check("world", groups.world());
  for (const Axis axis : kAxes) {
    Communicator& group = groups[axis];
    if (group.size() > 1 && group.size() < size) task.check(name_of(axis), group);
  }
  if (groups.ep().size() > 1 && groups.ep().size() < size) task.check("ep", groups.ep());
  OrderedJson results = OrderedJson::array();
  const std::string tables = size > 1 ? task.measure(results) : "";
  const std::string backend = backend_of_world(start);
  const OrderedJson report = {{"backend", backend},
                              {"world_size", size},
                              {"precision", precision_name(start.plan())},
                              {"results", results}};
  if (start.rank() == 0) write_file_atomically(output / kCollectivesName, report.dump(1) + "\n");
  if (size == 1)
    return "The device works, but one rank sends nothing; raise resources.world_size to try the links.\n";
  return fmt::format("Every collective and reduction is correct on {}, over {}, in {}.\n\n{}",
                     count_of(size, "rank"), backend, precision_name(start.plan()), tables);
}

}  // namespace

Outcome check_collectives(const Rank& rank) {
  const auto& [start, device, groups, supervisor] = rank;
  v1::Progress progress;
  progress.set_phase(v1::PHASE_STEP);
  CollectivesTask task(start, device, groups);
  try {
    supervisor.report(progress);
    const std::string summary = run(task, start, groups);
    if (start.rank() == 0) {
      for (const std::string& line : split(summary, '\n')) log::info("{}", line);
      progress.set_summary(summary);
    }
  } catch (const std::exception& error) {
    rank.give_up(error);
    throw;
  }
  *progress.mutable_counters() = counters_of(groups.traffic());
  supervisor.report(progress);
  return Outcome::kFinished;
}

}  // namespace tlcoord
