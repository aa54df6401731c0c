#pragma once

#include "common/plan/program.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/model/parameters.h"

namespace tlcoord {

// Carries out a program's ShardMoves within a ZeRO group.
class ShardMover {
 public:
  // Unless it `overlaps`, the collectives run between the kernels.
  ShardMover(Device& device, Communicator& zero_group, const Parameters& parameters, bool overlaps)
      : device_(device),
        group_(zero_group),
        parameters_(parameters),
        stream_(overlaps ? device.communication_stream() : device.compute_stream()) {}

  void run(const ShardMove& move);

 private:
  void gather(const ShardMove& move);
  void gather_run(Tensor own, Tensor whole);
  void reduce_scatter(const ShardMove& move);
  void accumulate(const ShardMove& move);
  Range own_part(Range run) const { return part_of(run, group_.size(), group_.rank()); }

  Device& device_;
  Communicator& group_;
  const Parameters& parameters_;
  Stream& stream_;
};

}  // namespace tlcoord
