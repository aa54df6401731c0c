#include "common/plan/advice.h"

#include <cmath>

#include "common/base/text.h"
#include "common/plan/outline.h"
#include "common/plan/sizing.h"
#include "common/spec/job_check.h"
#include "common/spec/names.h"
#include "proto/job/data.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kSuggestions = 3;
constexpr size_t kMostLayoutsTried = 24;
constexpr int kAmpleRanks = 1024;  // for any model that people train

// Collects the changes that work.
class Advisor {
 public:
  Advisor(const v1::Job& job, const std::function<bool(const v1::Job&)>& plans) : job_(job), plans_(plans) {}

  // `setting` is the change as the user would write it, and `beside` any second setting that it needs.
  bool try_change(std::string_view setting, const std::function<void(v1::Job&)>& change,
                  std::string_view beside = "") {
    v1::Job changed = job_;
    change(changed);
    if (!plans_(changed)) return false;
    working_.push_back(beside.empty() ? fmt::format("'{}'", setting)
                                      : fmt::format("'{}' and '{}'", setting, beside));
    return true;
  }

  const std::vector<std::string>& working() const { return working_; }

 private:
  const v1::Job& job_;
  const std::function<bool(const v1::Job&)>& plans_;
  std::vector<std::string> working_;
};

// The job has fixed these, and the planner could choose them.
void try_leaving_open(const v1::Job& job, Advisor& advisor) {
  const v1::Parallel& parallel = job.parallel();
  if (job.train().micro_batch_size() != 0)
    advisor.try_change("train.micro_batch_size: auto",
                       [](v1::Job& to) { to.mutable_train()->clear_micro_batch_size(); });
  if (!task_of(job).trains) return;
  if (parallel.has_zero())
    advisor.try_change("parallel.zero: auto", [](v1::Job& to) { to.mutable_parallel()->clear_zero(); });
  if (parallel.zero_group() != 0)
    advisor.try_change("parallel.zero_group: null",
                       [](v1::Job& to) { to.mutable_parallel()->clear_zero_group(); });
  if (parallel.has_sequence_parallel())
    advisor.try_change("parallel.sequence_parallel: auto",
                       [](v1::Job& to) { to.mutable_parallel()->clear_sequence_parallel(); });
  if (job.memory().strategy() != v1::MEMORY_STRATEGY_AUTO)
    advisor.try_change("memory.strategy: auto", [](v1::Job& to) { to.mutable_memory()->clear_strategy(); });
}

void try_offload(const v1::Job& job, Advisor& advisor) {
  const bool was_searched = job.parallel().is_auto() && !job.memory().has_offload();
  if (!task_of(job).trains || was_searched) return;
  for (const v1::Offload offload : {v1::OFFLOAD_CPU, v1::OFFLOAD_DISK}) {
    if (offload > job.memory().offload() &&
        advisor.try_change(fmt::format("memory.offload: {}", name_of(offload)),
                           [&](v1::Job& to) { to.mutable_memory()->set_offload(offload); }))
      return;
  }
}

void try_other_layouts(const v1::Job& job, Advisor& advisor) {
  const int world = world_size(job);
  if (!leaves_layout_open(job.parallel())) {
    const auto search = [&](v1::Job& to) {
      v1::Parallel automatic;
      automatic.set_is_auto(true);
      automatic.set_tp(1);
      automatic.set_pp(1);
      *to.mutable_parallel() = automatic;
      to.mutable_resources()->set_world_size(world);
    };
    advisor.try_change(
        "parallel: auto", search,
        job.resources().world_size() != 0 ? "" : fmt::format("resources.world_size: {}", world));
    return;
  }
  for (int least = 2 * job.resources().min_world_size(); least > 0 && least < world; least *= 2) {
    if (advisor.try_change(fmt::format("resources.world_size: {{min: {}, max: {}}}", least, world),
                           [&](v1::Job& to) { to.mutable_resources()->set_min_world_size(least); }))
      return;
  }
  const int first = job.resources().min_world_size() != 0 ? world : 2 * world;
  for (int size = first; size <= std::min(std::max(8 * world, kAmpleRanks), kMaxWorldSize); size *= 2) {
    if (advisor.try_change(fmt::format("resources.world_size: {}", size), [&](v1::Job& to) {
          to.mutable_resources()->set_world_size(size);
          to.mutable_resources()->clear_min_world_size();
        }))
      return;
  }
}

void try_shorter_sequences(const v1::Job& job, Advisor& advisor) {
  for (const int divisor : {2, 4, 16}) {
    const int length = job.data().sequence_length() / divisor;
    if (length > 1 && advisor.try_change(fmt::format("data.sequence_length: {}", length), [&](v1::Job& to) {
          to.mutable_data()->set_sequence_length(length);
        }))
      return;
  }
}

}  // namespace

std::string suggest_layouts(const v1::Job& job, const std::vector<int>& sizes,
                            const MemoryCheck& check_memory) {
  const Outliner outliner(job);
  const auto distance = [wanted =
                             Mesh::of(job.parallel(), data_parallel_size(job))](const v1::Parallel& layout) {
    const auto apart = [&, mesh = mesh_of(layout)](Axis axis) {
      return std::abs(std::log(1.0 * mesh.size(axis) / wanted.size(axis)));
    };
    // Without a stated ep, the largest is usually the quickest.
    const double ep_apart =
        wanted.ep > 1 ? std::abs(std::log(1.0 * mesh_of(layout).ep / wanted.ep)) : 1e-3 / mesh_of(layout).ep;
    return ep_apart / 4 + apart(Axis::kDp) / 2 + apart(Axis::kTp) + apart(Axis::kPp) + 2 * apart(Axis::kCp);
  };
  const auto works = [&](const v1::Parallel& layout) {
    try {
      return try_to_size(job, outliner.outline(layout), check_memory).has_value();
    } catch (const JobError&) {
      return false;
    }
  };
  std::vector<std::string> working;
  size_t tried = 0;
  for (size_t i = 0; i < sizes.size() && working.empty() && tried < kMostLayoutsTried; ++i) {
    std::vector<v1::Parallel> layouts = outliner.layouts_of(sizes[i]);
    std::ranges::stable_sort(layouts, {}, distance);
    // Leaves tries for the other sizes.
    if (sizes.size() > 1) layouts.resize(std::min(layouts.size(), kMostLayoutsTried / 2));
    for (const v1::Parallel& layout : layouts) {
      if (working.size() == kSuggestions || tried++ == kMostLayoutsTried) break;
      if (works(layout))
        working.push_back(fmt::format("{} ({})", mesh_of(layout).to_string(), count_of(sizes[i], "rank")));
    }
  }
  return working.empty() ? "" : "; nearest layouts that would work: " + join(working, ", ");
}

std::string suggest_settings(const v1::Job& job, const std::function<bool(const v1::Job&)>& plans) {
  Advisor advisor(job, plans);
  try_leaving_open(job, advisor);
  try_other_layouts(job, advisor);
  try_offload(job, advisor);
  // This changes what the job computes, so it comes last.
  if (advisor.working().empty()) try_shorter_sequences(job, advisor);
  return advisor.working().empty() ? "" : "; it would fit with " + join(advisor.working(), ", or with ");
}

std::vector<int> sizes_down_from(int size) {
  std::vector<int> sizes;
  for (; size >= 1; size = sizes.size() < 8 ? size - 1 : size / 2) sizes.push_back(size);
  return sizes;
}

std::string suggest_smaller_layouts(const v1::Job& job, int most_ranks, const MemoryCheck& check_memory) {
  return task_of(job).has_model ? suggest_layouts(job, sizes_down_from(most_ranks), check_memory) : "";
}

}  // namespace tlcoord
