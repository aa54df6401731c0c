#pragma once

#include <map>
#include <string>

#include "proto/state.proto.h"

namespace tlcoord {

// How much of the cluster jobs and owners have used. Recent use is counted in GPU-seconds, and halves every
// day.

struct Devices {
  int gpus = 0;
  int cpu_slots = 0;

  // In GPUs.
  double weight() const { return gpus + cpu_slots / kSlotsPerGpu; }
  static constexpr double kSlotsPerGpu = 16;
};

Devices devices_in(const v1::Allocation& allocation);
// Nothing, unless an attempt is under way.
Devices devices_held(const v1::JobRecord& job);
// The least that the job starts with. Nothing until it has been planned.
Devices devices_needed(const v1::JobRecord& job);

// Up to the Unix time `now_ms`, with the attempt that is under way.
v1::Use use_of(const v1::JobRecord& job, int64_t now_ms);
void add_use(const v1::Use& part, v1::Use& total);
double recent_use(const v1::Use& use, int64_t now_ms);

using UseByOwner = std::map<std::string, v1::Use>;

}  // namespace tlcoord
