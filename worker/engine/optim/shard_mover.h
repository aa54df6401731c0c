#pragma once

#include "common/plan/program.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/model/parameters.h"
#include "worker/engine/optim/data_groups.h"

namespace tlcoord {

// Carries out a program's ShardMoves within a ZeRO group.
class ShardMover {
 public:
  // Unless it `overlaps`, the collectives run between the kernels.
  ShardMover(Device& device, DataGroups groups, const Parameters& parameters, bool overlaps)
      : device_(device),
        groups_(groups),
        parameters_(parameters),
        stream_(overlaps ? device.communication_stream() : device.compute_stream()) {}

  void run(const ShardMove& move);

 private:
  void gather(const ShardMove& move);
  void gather_run(const Segment& run, Tensor own, Tensor whole);
  void reduce_scatter(const ShardMove& move);
  void accumulate(const ShardMove& move);
  Communicator& group_of(const Segment& run) const { return groups_[run.kind].dp; }
  Range own_part(const Segment& run) const {
    return part_of(run.span, group_of(run).size(), group_of(run).rank());
  }

  Device& device_;
  DataGroups groups_;
  const Parameters& parameters_;
  Stream& stream_;
};

}  // namespace tlcoord
