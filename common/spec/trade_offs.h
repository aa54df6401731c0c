#pragma once

#include "common/spec/section.h"
#include "proto/forward.h"
#include "proto/job/choices.proto.h"

// The keys that trade memory, communication and time.
namespace tlcoord {

void read_parallel(const Field& field, v1::Parallel& parallel);
void read_memory(const Field& field, v1::MemoryOptions& memory);
void read_compression(const Field& field, v1::Compression& compression);
void read_dynamic_batching(const Field& field, v1::DynamicBatching& batching);
void read_hardware(const Field& field, v1::Hardware& hardware);

void check_trade_offs(const v1::Job& job);

inline constexpr int64_t kDefaultBucketBytes = 25 << 20;
inline constexpr int kDefaultVirtualStages = 2;
inline constexpr int kDefaultTuningSteps = 100;

inline bool has_virtual_stages(v1::Schedule schedule) {
  return schedule == v1::SCHEDULE_INTERLEAVED || schedule == v1::SCHEDULE_ROUND_ROBIN;
}

}  // namespace tlcoord
