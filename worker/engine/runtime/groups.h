#pragma once

#include <memory>
#include <type_traits>

#include "common/model/axis.h"
#include "common/plan/mesh.h"
#include "proto/forward.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/device/device.h"
#include "worker/engine/optim/data_groups.h"
#include "worker/engine/runtime/timeline.h"

namespace tlcoord {

// One rank's process groups: the world, and one along each axis of the mesh. They record their calls on the
// timeline.
class Groups {
 public:
  Groups(const v1::Plan& plan, int rank, const std::string& node, Device& device, const Connect& connect,
         std::stop_token abort_token = {});

  // The dp group sums gradients, so it spans cp too. Under ZeRO it is the ZeRO group.
  Communicator& operator[](Axis axis) const { return *along_[axis]; }
  Communicator& world() const { return *world_; }
  // The first and last pipeline stage, if both hold a tied embedding; else this rank alone.
  Communicator& tied() const { return *tied_; }

  // The replicas that divide the experts between them.
  Communicator& ep() const { return *ep_; }
  DataGroups data() const {
    return {.dense = {*along_[Axis::kDp], *hsdp_}, .expert = {*expert_dp_, *expert_hsdp_}};
  }
  // When training, the TP ranks that hold the same KV head.
  Communicator& kv_copies() const { return *kv_copies_; }

  // Of all groups together.
  Traffic traffic() const;

  // Where the rank is in its sequence of collectives. Any thread may ask.
  struct Whereabouts {
    int64_t collectives_begun = 0;
    std::string waiting_in;  // such as "the dp group's all-reduce"; empty if it is in none
  };
  Whereabouts whereabouts() const;

  // Every rank's `value`, by rank. For decisions on the host, between steps.
  template <typename T>
  std::vector<T> gather(const T& value) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kMaxGatherBytes);
    std::vector<T> values(world_->size());
    gather_bytes(&value, sizeof(T), values.data());
    return values;
  }

  // Whether every rank says yes.
  bool all_agree(bool yes);
  // Holds the host until every rank has called it. It also proves that no earlier collective that the ranks
  // have waited for was fed garbage by a rank that had aborted.
  void await_all() { all_agree(true); }

  const Coordinate at;
  const std::stop_token abort;  // the one that `connect` was made with
  Timeline timeline;

 private:
  static constexpr int64_t kMaxGatherBytes = 256;

  class Joiner;

  std::vector<std::pair<const char*, const Communicator*>> all_by_name() const;
  void gather_bytes(const void* mine, int64_t bytes, void* all);

  Device& device_;
  // Declared first, so that it outlives the groups that NCCL splits from it.
  std::unique_ptr<Communicator> world_;
  ByAxis<std::unique_ptr<Communicator>> along_;
  std::unique_ptr<Communicator> tied_;
  std::unique_ptr<Communicator> hsdp_;
  std::unique_ptr<Communicator> kv_copies_;
  std::unique_ptr<Communicator> ep_;
  std::unique_ptr<Communicator> expert_dp_;
  std::unique_ptr<Communicator> expert_hsdp_;
  DeviceMemory staging_;
  uint64_t gathers_ = 0;
};

}  // namespace tlcoord
