#pragma once

#include <vector>

#include "proto/job.pb.h"

namespace tlcoord {

// One micro-batch through one stage, in one direction.
struct Pass {
  bool backward = false;
  int micro_batch = 0;

  bool operator==(const Pass&) const = default;
};

// For each stage, its passes in order. program.h turns this into something to run.
using PassOrder = std::vector<std::vector<Pass>>;

PassOrder training_order(v1::Schedule schedule, int stages, int micro_batches);
PassOrder forward_order(int stages, int micro_batches);

const char* schedule_name(v1::Schedule schedule);

}  // namespace tlcoord
