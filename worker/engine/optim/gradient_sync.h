#pragma once

#include <deque>
#include <map>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/optim/data_groups.h"
#include "worker/engine/optim/model_state.h"

namespace tlcoord {

// Gradient reduction over the replicas, a bucket at a time, with or without compression. Collectives go to
// the communication stream, and the codecs' kernels to the compute stream. A compressed bucket takes one or
// two rounds of communication (turns), and starting a new bucket moves every earlier one on to its next turn.
// From ZeRO-2 on, the program reduces each block within the ZeRO group, and only the sum over HSDP's copies
// is left.
class GradientSync {
 public:
  GradientSync(const v1::Plan& plan, Device& device, DataGroups groups, ModelState& state);

  const std::vector<Bucket>& buckets() const { return buckets_; }

  void start(const Bucket& bucket);
  // From here on in the compute stream, the gradients that this replica updates are summed.
  void finish();
  // The all-gather of the weights under ZeRO-1 and ZeRO-2, after each rank has updated its own shards.
  void share_weights();

  // A sum's payload counts once, as an all-reduce's does. This is what its calls have counted beyond that.
  int64_t bytes_counted_again() const { return bytes_counted_again_; }

 private:
  struct Sum {
    Bucket bucket;
    Tensor buffer;
    int turn = 0;
  };

  void advance();
  void take_turn(const Sum& sum);
  void halved(const Sum& sum);
  void gathered(const Sum& sum);
  void scattered(const Sum& sum);
  void low_rank(const Sum& sum);

  Stream& after_kernels();
  void reduce(const Bucket& bucket, Tensor tensor);
  void sum_over_copies();
  void recall_errors(Range span);
  void keep_errors(const Bucket& bucket, Range span);
  void clear_padding(Range span);
  Communicator& group_of(const Bucket& bucket) const { return groups_[bucket.kind].dp; }

  const v1::Plan& plan_;
  Device& device_;
  DataGroups groups_;
  ModelState& state_;
  SyncMemory sizes_;
  DeviceMemory memory_;
  std::vector<Bucket> buckets_;
  std::map<int64_t, int64_t> first_factors_;  // among the residuals, by a bucket's beginning
  std::deque<Sum> under_way_;
  int64_t bytes_counted_again_ = 0;
};

}  // namespace tlcoord
