#pragma once

#include <array>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

enum class Collective {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kBroadcast,
  kScatter,
  kGather,
  kAllToAll,
  kSendReceive
};

inline constexpr std::array kCollectives = {
    Collective::kAllReduce, Collective::kReduceScatter, Collective::kAllGather, Collective::kBroadcast,
    Collective::kScatter,   Collective::kGather,        Collective::kAllToAll,  Collective::kSendReceive};

const char* name_of(Collective collective);

// Runs collectives on one group, and compares what they give with what they should. Every member makes the
// same calls.
class CollectiveBench {
 public:
  // The buffers are fp32 or bf16, and hold a whole number of elements for each member.
  CollectiveBench(Device& device, Communicator& group, Tensor buffer, Tensor inbox)
      : device_(device), group_(group), buffer_(buffer), inbox_(inbox) {}

  // Puts it on the compute stream. In a send/receive, each member passes its buffer to the next one's inbox.
  // An all-to-all also ends in the inboxes.
  void enqueue(Collective collective, Reduction reduction = Reduction::kSum);

  // Each returns what was wrong on this rank, or "". The first tries every reduction.
  std::string check(Collective collective);
  std::string check_barrier();

 private:
  int root() const { return group_.size() - 1; }
  std::string check(Collective collective, Reduction reduction);
  float input(Collective collective, Reduction reduction, int64_t index) const;
  float expected(Collective collective, Reduction reduction, int64_t index) const;
  Range results(Collective collective) const;

  Device& device_;
  Communicator& group_;
  Tensor buffer_;
  Tensor inbox_;
};

}  // namespace tlcoord
