#pragma once

#include "common/plan/zero.h"
#include "worker/engine/comm/communicator.h"

namespace tlcoord {

// The groups in which a rank sums the gradients of one kind of weight; see common/plan/zero.h.
struct DataGroup {
  Communicator& dp;  // all of its data ranks, or under ZeRO its ZeRO group
  Communicator&
      hsdp;  // under HSDP, the ranks of the other ZeRO groups that hold the same shard; else this rank alone
};

struct DataGroups {
  DataGroup dense;
  DataGroup expert;

  const DataGroup& operator[](WeightKind kind) const { return kind == WeightKind::kDense ? dense : expert; }
};

}  // namespace tlcoord
