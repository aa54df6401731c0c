#include "common/plan/layout_search.h"

#include <boost/range/adaptor/reversed.hpp>
#include <deque>
#include <map>

#include "common/base/text.h"
#include "common/plan/outline.h"
#include "common/plan/settings.h"
#include "common/plan/sizing.h"
#include "common/spec/job_check.h"
#include "proto/job/memory.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kRivalsShown = 4;
constexpr size_t kMisfitsShown = 2;

// The estimates leave out host memory, so where that is short, every option that offloads fails its exact
// check.
constexpr int kMostExactMisfits = 200;

// A mesh with one schedule.
struct Layout {
  v1::Parallel parallel;
  v1::Plan outline;
  Sizer sizer;
};

struct Option {
  Layout* layout;
  Sizing sizing;
  double seconds = sizing.cost.seconds();

  Mesh mesh() const { return mesh_of(layout->parallel); }
  int64_t least_bytes() const { return layout->sizer.least_bytes(sizing); }
};

// GPipe and round robin are left out: 1F1B and interleaved 1F1B are as quick, and hold fewer activations.
std::vector<v1::Parallel> with_each_schedule(const v1::Parallel& mesh) {
  std::vector<v1::Parallel> layouts = {mesh};
  if (mesh.pp() == 1) return layouts;
  layouts.emplace_back(mesh).set_schedule(v1::SCHEDULE_ZERO_BUBBLE);
  for (const int chunks : {2, 4}) {
    layouts.emplace_back(mesh).set_schedule(v1::SCHEDULE_INTERLEAVED);
    layouts.back().set_virtual_stages(chunks);
  }
  return layouts;
}

std::string why_slower(const StepCost& cost, const StepCost& best) {
  size_t worst = 0;
  for (size_t part = 1; part < cost.parts.size(); ++part) {
    if (cost.parts[part] - best.parts[part] > cost.parts[worst] - best.parts[worst]) worst = part;
  }
  return fmt::format("{:.0f}% slower, mainly because of {}", 100 * (cost.seconds() / best.seconds() - 1),
                     StepCost::kNames[worst]);
}

void add_candidate(v1::Plan& plan, const Option& option, int64_t bytes, const std::string& verdict) {
  v1::Candidate& candidate = *plan.add_candidates();
  const Sharding& sharding = option.sizing.sharding;
  v1::Parallel& parallel = *candidate.mutable_parallel() = option.layout->parallel;
  parallel.set_zero(sharding.zero);
  parallel.set_zero_group(sharding.zero_group);
  parallel.set_sequence_parallel(sharding.sequence_parallel);
  candidate.set_offload(sharding.offload);
  candidate.set_micro_batch_size(option.sizing.micro_batch_size);
  candidate.set_strategy(option.sizing.strategy);
  candidate.set_step_seconds(option.seconds);
  candidate.set_memory_bytes(bytes);
  candidate.set_verdict(verdict);
}

class Search {
 public:
  Search(const v1::Job& job, int other_size, const MemoryCheck& check_memory)
      : job_(job),
        check_memory_(check_memory),
        outliner_(job),
        is_elastic_(other_size != world_size(job)),
        meshes_(outliner_.layouts_of(world_size(job))) {
    std::erase_if(meshes_, [&](v1::Parallel mesh) {
      mesh.set_dp(static_cast<int>(other_size / replica_size(mesh)));
      // With ep, an elastic job could change its size only by that many replicas at once.
      if (is_elastic_ && mesh.ep() > 1) return true;
      return mesh_of(mesh).size() != other_size || outliner_.shape_problem(mesh);
    });
    if (meshes_.empty()) {
      throw JobError("parallel",
                     "no layout of {} suits the model's heads and layers and train.global_batch_size",
                     count_of(world_size(job), "rank"));
    }
  }

  v1::Plan for_training() {
    outline_layouts();
    std::vector<Option> options = options_by_speed(/*offloads=*/false);
    std::vector<Fit> fitting = quickest_that_fit(options);
    if (fitting.empty()) {
      if (std::vector<Option> offloading = options_by_speed(/*offloads=*/true); !offloading.empty()) {
        options = std::move(offloading);
        fitting = quickest_that_fit(options);
      }
    }
    if (fitting.empty() && refusal_) throw JobError(*refusal_);
    if (fitting.empty()) refuse(options);

    v1::Plan plan = fitting[0].plan;
    const Option& best = *fitting[0].option;
    for (const auto& [option, whole] : fitting)
      add_candidate(plan, *option, peak_memory(whole),
                    option == &best ? "chosen" : why_slower(option->sizing.cost, best.sizing.cost));
    std::vector<Mesh> shown;
    for (const Option* quicker = options.data(); quicker != &best && shown.size() < kMisfitsShown;
         ++quicker) {
      if (std::ranges::count(shown, quicker->mesh()) > 0) continue;
      shown.push_back(quicker->mesh());
      add_candidate(plan, *quicker, quicker->least_bytes(), "does not fit");
    }
    return plan;
  }

  v1::Plan for_inference() {
    std::optional<v1::Plan> best;
    const auto pace = [&](const v1::Plan& plan) {
      return predict_step(job_, plan).seconds() / plan.dp() / plan.micro_batches() / plan.micro_batch_size();
    };
    for (const v1::Parallel& mesh : meshes_) {
      note_refusal([&] {
        v1::Plan plan = size_plan(job_, outliner_.outline(mesh), check_memory_);
        if (!best || pace(plan) < pace(*best)) best = std::move(plan);
      });
    }
    if (!best) throw JobError(*refusal_);
    return *best;
  }

 private:
  struct Fit {
    const Option* option;
    v1::Plan plan;
  };

  // A layout that exceeds a limit is skipped. Its error is reported only if no other layout works.
  void note_refusal(const std::function<void()>& attempt) {
    try {
      attempt();
    } catch (const JobError& error) {
      refusal_ = error;
    }
  }

  void outline_layouts() {
    for (const v1::Parallel& mesh : meshes_) {
      for (const v1::Parallel& parallel : with_each_schedule(mesh)) {
        if (outliner_.shape_problem(parallel)) continue;
        if (splits_backward(parallel.schedule()) && outliner_.model().sparse_layers() > 0)
          continue;  // experts defer nothing
        const v1::Plan outline = outliner_.outline(parallel);
        layouts_.push_back({parallel, outline, Sizer(job_, outliner_.model(), outline)});
      }
    }
  }

  // If `offloads`, the options that offload more than the job asks for; otherwise all the other options.
  std::vector<Option> options_by_speed(bool offloads) {
    const bool is_strategy_open = job_.memory().strategy() == v1::MEMORY_STRATEGY_AUTO;
    std::vector<Option> options;
    for (Layout& layout : layouts_) {
      const std::vector<Sharding> shardings = shardings_to_try(layout.outline, offloads);
      for (const Sharding& sharding : shardings) {
        for (const Sizing& sizing : layout.sizer.sizings(sharding, layout.sizer.useful_size())) {
          const bool offloads_more = sharding.offload != shardings.front().offload ||
                                     (is_strategy_open && sizing.strategy == v1::MEMORY_STRATEGY_EXTREME);
          if (offloads_more == offloads) options.push_back({&layout, sizing});
        }
      }
    }
    std::ranges::stable_sort(options, {}, &Option::seconds);
    return options;
  }

  std::vector<Sharding> shardings_to_try(const v1::Plan& outline, bool offloads) const {
    std::vector<Sharding> all = shardings_of(job_, outline);
    const auto add_variants = [&](const std::function<bool(Sharding&)>& change) {
      for (Sharding variant : std::vector(all)) {
        if (change(variant)) all.push_back(variant);
      }
    };
    // HSDP, with a copy on each node. An elastic job could then only change its size by whole nodes.
    const int group = rates_for(job_, outline).ranks_per_node / Mesh::of(outline).stride(Axis::kDp);
    if (!is_elastic_ && !compresses_gradients(outline) && group > 1 && group < outline.dp() &&
        outline.dp() % group == 0) {
      add_variants([&](Sharding& variant) {
        variant.zero_group = group;
        return variant.zero > 0;
      });
    }
    if (offloads && job_.parallel().is_auto() && !job_.memory().has_offload()) {
      add_variants([&](Sharding& variant) {
        variant.offload = is_on_gpus(outline) ? v1::OFFLOAD_CPU : v1::OFFLOAD_DISK;
        return true;
      });
    }
    return all;
  }

  // The best option of each of a few meshes.
  std::vector<Fit> quickest_that_fit(const std::vector<Option>& options) {
    std::vector<Fit> fitting;
    int misfits = 0;
    for (const Option& option : options) {
      if (fitting.size() > kRivalsShown || misfits == kMostExactMisfits) break;
      if (std::ranges::any_of(fitting, [&](const Fit& fit) { return fit.option->mesh() == option.mesh(); }))
        continue;
      Sizer& sizer = option.layout->sizer;
      note_refusal([&] {
        if (!may_fit(option, sizer.state_bytes(option.sizing)) || !may_fit(option, option.least_bytes()))
          return;
        if (auto plan = sizer.try_sizing(option.sizing, check_memory_)) {
          fitting.push_back({&option, *std::move(plan)});
        } else {
          ++misfits;
        }
      });
    }
    return fitting;
  }

  // The memory check is slow on a large cluster, so this remembers what did fit and what did not.
  bool may_fit(const Option& option, int64_t bytes) {
    const v1::Plan& sketch = option.layout->sizer.sketch(option.sizing, bytes);
    Bounds& bounds = bounds_[communicator_bytes(sketch)];
    if (bytes <= bounds.fits) return true;
    if (bytes >= bounds.too_much) return false;
    const bool fits = memory_problem(job_, sketch, check_memory_).empty();
    if (fits) {
      bounds.fits = bytes;
    } else {
      bounds.too_much = bytes;
    }
    return fits;
  }

  [[noreturn]] void refuse(const std::vector<Option>& options) const {
    const Option* leanest = nullptr;
    int64_t least = INT64_MAX;
    // Clang 14, which builds the fuzzers, cannot compile std::views.
    for (const Option& option : boost::adaptors::reverse(options)) {
      if (option.layout->sizer.state_bytes(option.sizing) >= least) continue;
      if (const int64_t bytes = option.least_bytes(); bytes < least)
        std::tie(leanest, least) = std::pair(&option, bytes);
    }
    TL_ASSERT(leanest != nullptr);
    const std::string problem =
        memory_problem(job_, leanest->layout->sizer.complete(leanest->sizing), check_memory_);
    throw JobError("parallel", "no layout of {} fits: even under {}, {}", count_of(world_size(job_), "rank"),
                   leanest->mesh().to_string(),
                   problem.empty() ? "a rank needs a little more than there is" : problem);
  }

  struct Bounds {
    int64_t fits = 0;
    int64_t too_much = INT64_MAX;
  };

  const v1::Job& job_;
  const MemoryCheck& check_memory_;
  Outliner outliner_;
  bool is_elastic_;
  std::vector<v1::Parallel> meshes_;
  std::optional<JobError> refusal_;
  std::deque<Layout> layouts_;
  std::map<int64_t, Bounds> bounds_;  // by the memory that NCCL takes
};

}  // namespace

v1::Plan search_layouts(const v1::Job& job, int other_size, const MemoryCheck& check_memory) {
  Search search(job, other_size, check_memory);
  return task_of(job).trains ? search.for_training() : search.for_inference();
}

}  // namespace tlcoord
