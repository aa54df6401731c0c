#pragma once

#include <optional>
#include <string>
#include <vector>

#include "proto/control.proto.h"
#include "proto/job.proto.h"
#include "proto/plan.proto.h"
#include "proto/state.proto.h"

namespace tlcoord {

// The resources that a node can give to jobs.
struct Capacity {
  std::string node;
  std::string incarnation;
  int slots = 0;
  int cores = 0;
  int64_t memory_bytes = 0;
  std::vector<v1::Gpu> gpus;
  std::string why_no_gpus;
  int64_t snapshot_bytes = 0;
  std::string snapshot_address;
  bool can_switch_user = false;
};

// Whether resources.nodes allows the node, and its worker can run the job as the job's Unix user.
bool may_use(const v1::Job& job, const std::string& node, bool can_switch_user);
// The nodes that the job may use.
std::vector<Capacity> eligible(const v1::Job& job, std::vector<Capacity> capacities);

// The job with its device settled: `auto` takes GPUs if any node that it may use has one.
v1::Job with_device_for(v1::Job job, const std::vector<Capacity>& capacities);

// For `threads_per_rank: auto`. A GPU rank's threads only load, restore and checksum weights, and take no CPU
// slots.
inline constexpr int kMostThreadsBesideAGpu = 16;

// A notice for a job that `auto` leaves on CPUs because a node's GPUs do not work, or "".
std::string explain_cpus(const v1::Job& submitted, const std::vector<Capacity>& capacities);

// Places all of the job's ranks on as few nodes as possible, or returns nothing. An elastic job gets as many
// ranks as fit. A TP group stays within a node wherever it can. `rank_bytes` is the memory to count for each
// rank.
std::optional<std::vector<v1::Allocation>> place(const v1::Job& job, int64_t rank_bytes,
                                                 const std::vector<Capacity>& capacities);

// The same, counting the plan's device memory and what it offloads to the host.
std::optional<std::vector<v1::Allocation>> place(const v1::Job& job, const v1::Plan& plan,
                                                 const std::vector<Capacity>& capacities);

// The same ranks on the same nodes and GPUs as `before`. Where a node no longer has room for its ranks, they
// move together to a node that was not in use. Nothing if there is no such node.
std::optional<std::vector<v1::Allocation>> place_as_before(const v1::Job& job, const v1::Plan& plan,
                                                           const std::vector<v1::Allocation>& before,
                                                           const std::vector<Capacity>& capacities);

// The host memory that counts for each rank: resources.memory, or what the plan needs there if that is more.
int64_t host_bytes_per_rank(const v1::Job& job, const v1::Plan& plan);
// Why the plan does not keep within resources.memory, or "".
std::string memory_limit_problem(const v1::Job& job, const v1::Plan& plan);
// Such as "2 GiB", or "2 GiB and 8 GiB of host memory".
std::string describe_needs(const v1::Job& job, const v1::Plan& plan);

inline int ranks_in(const std::vector<v1::Allocation>& allocations) {
  return allocations.back().first_rank() + allocations.back().rank_count();
}

// Why `capacities` have too few slots or GPUs for the job, with both numbers. `have` ends "but the workers
// ...".
std::string describe_shortage(const v1::Job& job, const std::vector<Capacity>& capacities,
                              std::string_view have);

// Plans the job for an idle cluster with these capacities. Throws a JobError if it could never fit.
v1::Plan plan_for_cluster(const v1::Job& submitted, const std::vector<Capacity>& capacities);

}  // namespace tlcoord
