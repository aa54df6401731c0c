#include "coordinator/core/usage.h"

#include <cmath>
#include <numbers>

#include "common/spec/job_check.h"
#include "proto/job.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

constexpr double kHalfLifeSeconds = 86'400;

double decay_over(int64_t ms) { return std::exp2(-1e-3 * std::max<int64_t>(0, ms) / kHalfLifeSeconds); }

}  // namespace

Devices devices_in(const v1::Allocation& allocation) {
  if (!allocation.gpu_ids().empty()) return {.gpus = allocation.gpu_ids_size()};
  return {.cpu_slots = allocation.rank_count() * allocation.threads_per_rank()};
}

Devices devices_held(const v1::JobRecord& job) {
  Devices all;
  if (job.attempt().over()) return all;
  for (const v1::Allocation& allocation : job.attempt().allocations()) {
    all.gpus += devices_in(allocation).gpus;
    all.cpu_slots += devices_in(allocation).cpu_slots;
  }
  return all;
}

Devices devices_needed(const v1::JobRecord& job) {
  if (!job.has_plan()) return {};
  const v1::Resources& resources = job.job().resources();
  const int ranks = possible_sizes(job.job()).back();
  if (resources.device() == v1::DEVICE_CUDA) return {.gpus = ranks};
  return {.cpu_slots = ranks * std::max(1, resources.threads_per_rank())};
}

v1::Use use_of(const v1::JobRecord& job, int64_t now_ms) {
  const Devices held = devices_held(job);
  const int64_t run_ms = std::max<int64_t>(0, now_ms - job.attempt().started_ms());
  v1::Use use;
  use.set_gpu_seconds(1e-3 * run_ms * held.gpus);
  use.set_cpu_slot_seconds(1e-3 * run_ms * held.cpu_slots);
  // The integral of the decay over the time that the attempt has run.
  use.set_recent(held.weight() * kHalfLifeSeconds / std::numbers::ln2 * (1 - decay_over(run_ms)));
  use.set_time_ms(now_ms);
  add_use(job.use(), use);
  return use;
}

void add_use(const v1::Use& part, v1::Use& total) {
  const int64_t later_ms = std::max(part.time_ms(), total.time_ms());
  total.set_gpu_seconds(total.gpu_seconds() + part.gpu_seconds());
  total.set_cpu_slot_seconds(total.cpu_slot_seconds() + part.cpu_slot_seconds());
  total.set_recent(recent_use(total, later_ms) + recent_use(part, later_ms));
  total.set_time_ms(later_ms);
}

double recent_use(const v1::Use& use, int64_t now_ms) {
  return use.recent() * decay_over(now_ms - use.time_ms());
}

}  // namespace tlcoord
