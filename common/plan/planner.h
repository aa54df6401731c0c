#pragma once

#include <functional>
#include <string>

#include "common/plan/memory.h"
#include "common/plan/mesh.h"
#include "proto/forward.h"
#include "proto/plan.proto.h"

namespace tlcoord {

// Why the devices at hand cannot hold a plan's memory, or "" if they can.
using MemoryCheck = std::function<std::string(const v1::Plan&)>;

// Checks the job against its model and settles every `auto` that touches arithmetic. A refusal is a
// JobError that gives the numbers, and the settings and layouts that would work. A device that is still
// `auto` is taken for a CPU.
v1::Plan plan_job(const v1::Job& job, const MemoryCheck& check_memory = {});

// An elastic job's plan at another of its sizes. It depends on the size alone, not on the way there.
v1::Plan resize(const v1::Job& job, v1::Plan plan, int world_size);

// The same plan with another micro-batch size.
v1::Plan with_micro_batch_size(v1::Plan plan, int global_batch_size, int micro_batch_size);

// Whether the planner may choose the job's layout: it says `parallel: auto`, or states only its world size.
bool leaves_layout_open(const v1::Parallel& parallel);

// Whether the layout is the planner's choice: under `parallel: auto`, or for a job that states only its world
// size and does not fit with dp alone.
bool has_chosen_layout(const v1::Job& job, const v1::Plan& plan);

// Writes what the plan settled into the job, so that planning it again gives the same: the layout that
// `parallel: auto` chose, and the sharding, batch sizes and memory strategy.
void keep_layout(const v1::Plan& plan, v1::Job& job);
void keep_sizes(const v1::Plan& plan, v1::Job& job);

// For a job that stated no layout and did not get dp alone; else empty.
std::string notice_of_chosen_layout(const v1::Job& job, const v1::Plan& plan);

// The job's settings that the plan had no use for.
std::vector<std::string> plan_notices(const v1::Job& job, const v1::Plan& plan);

// "; nearest layouts that would work: ..." for a job that is limited to `most_ranks`.
std::string suggest_smaller_layouts(const v1::Job& job, int most_ranks, const MemoryCheck& check_memory = {});

}  // namespace tlcoord
