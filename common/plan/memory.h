#pragma once

#include "common/plan/program.h"
#include "proto/plan.proto.h"

namespace tlcoord {

// The memory of one of the stage's ranks, without its activations.
v1::Memory count_state(const v1::Plan& plan, int stage);

// Gives each stage its figures, by the layouts that the engine allocates.
void count_memory(v1::Plan& plan, const std::vector<Program>& programs);

// Adds a checkpoint's part, and any snapshots, to each stage's `host`.
void count_copies(v1::Plan& plan, bool has_snapshots);

// The memory of the plan's largest rank.
int64_t peak_memory(const v1::Plan& plan);

// The most that a GPU rank offloads to host memory.
int64_t offloaded_bytes(const v1::Plan& plan);
// Makes every rank claim that much, as an elastic job does at each of its sizes.
void reserve_offloaded_bytes(v1::Plan& plan, int64_t bytes);

// On a GPU, an allowance for the buffers that NCCL allocates for each communicator.
int64_t communicator_bytes(const v1::Plan& plan);

// The peak memory plus that allowance.
int64_t device_memory_needed(const v1::Plan& plan);

}  // namespace tlcoord
