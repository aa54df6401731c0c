#include "coordinator/core/placement.h"

#include <algorithm>
#include <set>

#include "common/base/error.h"
#include "common/base/gpus.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/spec/job_check.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

int slots_per_rank(const v1::Job& job) { return std::max(1, job.resources().threads_per_rank()); }

bool wants_gpus(const v1::Job& job) { return job.resources().device() == v1::DEVICE_CUDA; }

bool is_too_old_for(const v1::Job& job, const v1::Gpu& gpu) {
  return !task_of(job).runs_user_program && !why_too_old(gpu.name(), gpu.compute_capability()).empty();
}

bool has_gpu_for(const v1::Job& job, const Capacity& capacity) {
  return std::ranges::any_of(capacity.gpus, [&](const v1::Gpu& gpu) { return !is_too_old_for(job, gpu); });
}

std::string why_no_gpu_for(const v1::Job& job, const Capacity& capacity) {
  if (capacity.gpus.empty()) return capacity.why_no_gpus;
  return has_gpu_for(job, capacity)
             ? ""
             : why_too_old(capacity.gpus[0].name(), capacity.gpus[0].compute_capability());
}

int64_t planned_host_bytes(const v1::Plan& plan) {
  return is_on_gpus(plan) ? offloaded_bytes(plan) : peak_memory(plan);
}

// What one rank takes.
struct Needs {
  int64_t gpu_bytes = 0;
  int64_t host_bytes = 0;
};

Needs needs_of(const v1::Job& job, int64_t rank_bytes, int64_t host_bytes = 0) {
  host_bytes = std::max(host_bytes, job.resources().memory_bytes());
  return wants_gpus(job) ? Needs{rank_bytes, host_bytes} : Needs{0, std::max(host_bytes, rank_bytes)};
}

bool suits(const v1::Job& job, int64_t rank_bytes, const v1::Gpu& gpu) {
  const auto& ids = job.resources().gpu_ids();
  return !is_too_old_for(job, gpu) && usable_gpu_memory(gpu.memory_bytes()) >= rank_bytes &&
         (ids.empty() || std::ranges::count(ids, gpu.id()) > 0);
}

std::vector<v1::Gpu> gpus_for(const v1::Job& job, int64_t rank_bytes, const Capacity& capacity) {
  std::vector<v1::Gpu> gpus = capacity.gpus;
  std::erase_if(gpus, [&](const v1::Gpu& gpu) { return !suits(job, rank_bytes, gpu); });
  return gpus;
}

int ranks_that_fit(const v1::Job& job, Needs needs, const Capacity& capacity) {
  int64_t ranks = wants_gpus(job) ? std::ranges::count_if(
                                        capacity.gpus,
                                        [&](const v1::Gpu& gpu) { return suits(job, needs.gpu_bytes, gpu); })
                                  : capacity.slots / slots_per_rank(job);
  if (needs.host_bytes > 0) ranks = std::min(ranks, capacity.memory_bytes / needs.host_bytes);
  return static_cast<int>(std::max<int64_t>(0, ranks));
}

struct Candidate {
  const Capacity* capacity;
  int fit;  // ranks
};

v1::Allocation allocate(const v1::Job& job, int64_t rank_bytes, const Capacity& capacity, int first_rank,
                        int count) {
  v1::Allocation allocation;
  allocation.set_node(capacity.node);
  allocation.set_incarnation(capacity.incarnation);
  allocation.set_first_rank(first_rank);
  allocation.set_rank_count(count);
  // More threads than cores would only spin against each other.
  int automatic = std::max(1, std::min(capacity.slots, capacity.cores) / count);
  if (wants_gpus(job)) {
    const std::vector<v1::Gpu> gpus = gpus_for(job, rank_bytes, capacity);
    for (int rank = 0; rank < count; ++rank) allocation.add_gpu_ids(gpus[rank].id());
    automatic =
        std::clamp(capacity.cores / static_cast<int>(capacity.gpus.size()), 1, kMostThreadsBesideAGpu);
  }
  allocation.set_threads_per_rank(job.resources().threads_per_rank() > 0 ? job.resources().threads_per_rank()
                                                                         : automatic);
  return allocation;
}

// Fills the nodes in order, with a multiple of `granule` ranks on each.
std::optional<std::vector<v1::Allocation>> fill(const v1::Job& job, int64_t rank_bytes,
                                                const std::vector<Candidate>& candidates, int world,
                                                int granule) {
  const int per_node = job.resources().ranks_per_node();
  std::vector<v1::Allocation> allocations;
  int placed = 0;
  for (const auto& [node, fit] : candidates) {
    const Capacity& capacity = *node;
    const int count = std::min(world - placed, per_node > 0 ? per_node : fit / granule * granule);
    if (count == 0 || count > fit) continue;
    allocations.push_back(allocate(job, rank_bytes, capacity, placed, count));
    placed += count;
  }
  return placed == world ? std::optional(allocations) : std::nullopt;
}

std::optional<std::vector<v1::Allocation>> place_ranks(const v1::Job& job, Needs needs,
                                                       const std::vector<Capacity>& capacities) {
  std::vector<Candidate> candidates;
  for (const Capacity& capacity : capacities) {
    const int fit =
        may_use(job, capacity.node, capacity.can_switch_user) ? ranks_that_fit(job, needs, capacity) : 0;
    if (fit > 0) candidates.push_back({&capacity, fit});
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::fit);
  for (const int world : possible_sizes(job)) {
    // A job that one node can hold takes the fullest such node, which keeps the others' GPUs together for
    // larger jobs.
    const auto too_small =
        std::ranges::partition_point(candidates, [&](const Candidate& each) { return each.fit >= world; });
    if (wants_gpus(job) && too_small != candidates.begin()) {
      const Candidate fullest = *std::ranges::find(candidates, std::prev(too_small)->fit, &Candidate::fit);
      if (auto allocations = fill(job, needs.gpu_bytes, {fullest}, world, 1)) return allocations;
    }
    const Mesh mesh = Mesh::of(job.parallel(), static_cast<int>(world / replica_size(job.parallel())));
    for (const int granule : {mesh.tensor_granule(), 1}) {
      if (auto allocations = fill(job, needs.gpu_bytes, candidates, world, granule)) return allocations;
    }
  }
  return std::nullopt;
}

std::string describe_gpu_shortage(const v1::Job& job, const std::vector<Capacity>& capacities,
                                  const std::string& where, std::string_view have) {
  int64_t gpus = 0;
  int64_t nodes = 0;
  std::string example;
  for (const Capacity& capacity : capacities) {
    gpus += ranks_that_fit(job, needs_of(job, 0), capacity);
    nodes += ranks_that_fit(job, needs_of(job, 0), capacity) > 0 ? 1 : 0;
    if (const std::string why = why_no_gpu_for(job, capacity); !why.empty() && example.empty())
      example = fmt::format(" (on {}, {})", capacity.node, why);
  }
  return fmt::format("needs {}{}{}, but the workers {} {} on {}{}",
                     count_of(possible_sizes(job).back(), "GPU"),
                     job.resources().gpu_ids().empty() ? "" : " among resources.gpu_ids", where, have, gpus,
                     count_of(nodes, "node"), example);
}

}  // namespace

bool may_use(const v1::Job& job, const std::string& node, bool can_switch_user) {
  return allows_node(job, node) && (can_switch_user || job.unix_user().empty());
}

std::vector<Capacity> eligible(const v1::Job& job, std::vector<Capacity> capacities) {
  std::erase_if(capacities, [&](const Capacity& capacity) {
    return !may_use(job, capacity.node, capacity.can_switch_user);
  });
  return capacities;
}

v1::Job with_device_for(v1::Job job, const std::vector<Capacity>& capacities) {
  const std::vector<Capacity> allowed = eligible(job, capacities);
  const bool any =
      std::ranges::any_of(allowed, [&](const Capacity& capacity) { return has_gpu_for(job, capacity); });
  job.mutable_resources()->set_device(device_for(job, any));
  int most = 0;
  std::set<int> capabilities;
  for (const Capacity& capacity : allowed) {
    most = std::max(most, ranks_that_fit(job, needs_of(job, 0), capacity));
    for (const v1::Gpu& gpu : gpus_for(job, 0, capacity)) capabilities.insert(gpu.compute_capability());
  }
  if (wants_gpus(job) && !capabilities.empty())
    job.mutable_hardware()->set_compute_capability(*capabilities.begin());
  if (leaves_layout_open(job.parallel())) job.mutable_hardware()->set_ranks_per_node(most);
  return job;
}

std::string explain_cpus(const v1::Job& submitted, const std::vector<Capacity>& capacities) {
  if (device_for(submitted, true) == v1::DEVICE_CPU || wants_gpus(with_device_for(submitted, capacities)))
    return "";
  for (const Capacity& capacity : eligible(submitted, capacities)) {
    if (const std::string why = why_no_gpu_for(submitted, capacity); is_unexpected(why))
      return fmt::format("the job runs on CPUs, since on {} {}", capacity.node, why);
  }
  return "";
}

std::optional<std::vector<v1::Allocation>> place(const v1::Job& job, int64_t rank_bytes,
                                                 const std::vector<Capacity>& capacities) {
  return place_ranks(job, needs_of(job, rank_bytes), capacities);
}

std::optional<std::vector<v1::Allocation>> place(const v1::Job& job, const v1::Plan& plan,
                                                 const std::vector<Capacity>& capacities) {
  return place_ranks(job, needs_of(job, device_memory_needed(plan), offloaded_bytes(plan)), capacities);
}

std::optional<std::vector<v1::Allocation>> place_as_before(const v1::Job& job, const v1::Plan& plan,
                                                           const std::vector<v1::Allocation>& before,
                                                           const std::vector<Capacity>& capacities) {
  const Needs needs = needs_of(job, device_memory_needed(plan), offloaded_bytes(plan));
  const std::vector<Capacity> allowed = eligible(job, capacities);
  std::set<std::string> taken;
  for (const v1::Allocation& old : before) taken.insert(old.node());
  std::vector<v1::Allocation> allocations;
  for (const v1::Allocation& old : before) {
    const auto has_room = [&](const Capacity& each) {
      return ranks_that_fit(job, needs, each) >= old.rank_count();
    };
    auto node = std::ranges::find(allowed, old.node(), &Capacity::node);
    const bool stays = node != allowed.end() && has_room(*node);
    if (!stays) {
      node = std::ranges::find_if(
          allowed, [&](const Capacity& each) { return !taken.contains(each.node) && has_room(each); });
      if (node == allowed.end()) return std::nullopt;
      taken.insert(node->node);
    }
    v1::Allocation& allocation =
        allocations.emplace_back(allocate(job, needs.gpu_bytes, *node, old.first_rank(), old.rank_count()));
    const std::vector<v1::Gpu> gpus = gpus_for(job, needs.gpu_bytes, *node);
    const auto is_free = [&](int id) { return std::ranges::count(gpus, id, &v1::Gpu::id) > 0; };
    if (stays && std::ranges::all_of(old.gpu_ids(), is_free)) *allocation.mutable_gpu_ids() = old.gpu_ids();
  }
  return allocations;
}

int64_t host_bytes_per_rank(const v1::Job& job, const v1::Plan& plan) {
  return std::max(job.resources().memory_bytes(), planned_host_bytes(plan));
}

std::string memory_limit_problem(const v1::Job& job, const v1::Plan& plan) {
  const int64_t limit = job.resources().memory_bytes();
  const int64_t planned = planned_host_bytes(plan);
  // The engine's process holds a little more than its arenas.
  const int64_t needed = planned + planned / 20 + (32 << 20);
  if (limit == 0 || !task_of(job).has_model || needed <= limit) return "";
  return fmt::format("a rank needs {} of host memory, and resources.memory is {}", format_size(needed),
                     format_size(limit));
}

std::string describe_needs(const v1::Job& job, const v1::Plan& plan) {
  const int64_t on_host = host_bytes_per_rank(job, plan);
  if (!is_on_gpus(plan)) return format_size(on_host);
  return format_size(device_memory_needed(plan)) +
         (on_host > 0 ? fmt::format(" and {} of host memory", format_size(on_host)) : "");
}

std::string describe_shortage(const v1::Job& job, const std::vector<Capacity>& capacities,
                              std::string_view have) {
  const v1::Resources& resources = job.resources();
  std::string where;
  if (resources.ranks_per_node() > 0) where += fmt::format(", {} to a node", resources.ranks_per_node());
  if (!resources.nodes().empty())
    where += ", on " + join({resources.nodes().begin(), resources.nodes().end()}, " or ");
  if (resources.memory_bytes() > 0)
    where += fmt::format(", each with {} of memory", format_size(resources.memory_bytes()));
  if (!job.unix_user().empty())
    where += fmt::format(", under workers that are root and so can run it as {}", job.unix_user());
  if (wants_gpus(job)) return describe_gpu_shortage(job, eligible(job, capacities), where, have);
  const int least = possible_sizes(job).back();
  const std::string shape =
      fmt::format("{} of {}{}", count_of(least, "rank"), count_of(slots_per_rank(job), "thread"), where);
  int64_t slots = 0;
  int64_t nodes = 0;
  for (const Capacity& capacity : eligible(job, capacities)) {
    int64_t usable = capacity.slots;
    if (resources.memory_bytes() > 0)
      usable = std::min(usable, std::max<int64_t>(0, capacity.memory_bytes) / resources.memory_bytes() *
                                    slots_per_rank(job));
    slots += usable;
    nodes += usable > 0 ? 1 : 0;
  }
  return fmt::format("needs {} ({}), but the workers {} {} on {}",
                     count_of(int64_t{least} * slots_per_rank(job), "CPU slot"), shape, have, slots,
                     count_of(nodes, "node"));
}

v1::Plan plan_for_cluster(const v1::Job& submitted, const std::vector<Capacity>& capacities) {
  const v1::Job job = with_device_for(submitted, capacities);
  int most_ranks = 0;
  int64_t most_memory = 0;
  for (const Capacity& capacity : eligible(job, capacities)) {
    const int fit = ranks_that_fit(job, needs_of(job, 0), capacity);
    most_ranks +=
        job.resources().ranks_per_node() > 0 ? std::min(fit, job.resources().ranks_per_node()) : fit;
    if (!wants_gpus(job)) most_memory = std::max(most_memory, capacity.memory_bytes);
    for (const v1::Gpu& gpu : wants_gpus(job) ? gpus_for(job, 0, capacity) : std::vector<v1::Gpu>())
      most_memory = std::max(most_memory, usable_gpu_memory(gpu.memory_bytes()));
  }
  const MemoryCheck fits = [&](const v1::Plan& plan) -> std::string {
    if (std::string problem = memory_limit_problem(job, plan); !problem.empty()) return problem;
    v1::Job variant = job;
    variant.mutable_resources()->set_world_size(Mesh::of(plan).size());
    variant.mutable_parallel()->set_tp(plan.tp());
    variant.mutable_parallel()->set_pp(plan.pp());
    variant.mutable_parallel()->set_cp(plan.cp());
    variant.mutable_parallel()->set_ep(plan.ep());
    if (place(variant, plan, capacities)) return "";
    return fmt::format("a rank needs {}, and {} do not fit on {} with at most {} each",
                       describe_needs(job, plan), count_of(Mesh::of(plan).size(), "rank"),
                       wants_gpus(job) ? "GPUs" : "workers", format_size(most_memory));
  };
  if (!job.unix_user().empty() && !capacities.empty() &&
      std::ranges::none_of(capacities, &Capacity::can_switch_user))
    throw JobError("",
                   "this token's jobs run as {}, which takes workers that are root, and there is none; ask "
                   "an administrator",
                   job.unix_user());
  if (const auto largest = std::ranges::max_element(capacities, {}, &Capacity::memory_bytes);
      largest != capacities.end() && largest->memory_bytes < job.resources().memory_bytes()) {
    throw JobError("resources.memory",
                   "resources.memory is {} for each rank, and the largest node has {}; lower it",
                   format_size(job.resources().memory_bytes()), format_size(largest->memory_bytes));
  }
  if (!place(job, 0, capacities)) {
    throw JobError(
        wants_gpus(job) && most_ranks == 0 ? "resources.device" : "parallel",
        "the job {}; {}add workers or pass --wait-for-workers{}", describe_shortage(job, capacities, "have"),
        wants_gpus(job) && device_for(submitted, false) == v1::DEVICE_CPU ? "set resources.device to cpu, "
                                                                          : "",
        suggest_smaller_layouts(job, std::min(most_ranks, world_size(job) - 1), fits));
  }
  return plan_job(job, fits);
}

}  // namespace tlcoord
