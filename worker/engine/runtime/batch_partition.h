#pragma once

#include <vector>

#include "common/base/arithmetic.h"
#include "proto/forward.h"

namespace tlcoord {

// How a global batch is divided among the replicas, and into micro-batches.
struct BatchPartition {
  std::vector<int> shares;  // samples, by replica
  int micro_batch_size = 0;

  static BatchPartition evenly(int64_t samples, const v1::Plan& plan);

  // The samples that a replica takes, as indices into `tokens`, which has each one's size. If their sizes
  // differ, a share is one of the batch's tokens, and not of its samples.
  std::vector<int64_t> samples_of(int replica, const std::vector<int64_t>& tokens) const;
  bool operator==(const BatchPartition&) const = default;
};

}  // namespace tlcoord
