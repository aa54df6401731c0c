#pragma once

#include <deque>
#include <map>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/model/parameters.h"

namespace tlcoord {

// Sums buckets of gradients over the replicas. Calls go to the communication stream, and the kernels before,
// between and after them to the compute stream: each new bucket takes the earlier ones a turn further.
class GradientSync {
 public:
  GradientSync(const v1::Plan& plan, Device& device, Communicator& dp, Parameters& parameters);

  const std::vector<Bucket>& buckets() const { return buckets_; }

  void start(const Bucket& bucket);
  // From here on in the compute stream, the gradients that this replica updates are summed.
  void finish();
  // After an update in which each replica changed only its own shards.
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
  void reduce(Tensor tensor);
  void recall_errors(Range span);
  void keep_errors(const Bucket& bucket, Range span);
  void clear_padding(Range span);
  Range shard_of(Range span, int replica) const;

  const v1::Plan& plan_;
  Device& device_;
  Communicator& dp_;
  Parameters& parameters_;
  SyncMemory sizes_;
  DeviceMemory memory_;
  std::vector<Bucket> buckets_;
  std::map<int64_t, int64_t> first_factors_;  // among the residuals, by a bucket's beginning
  std::deque<Sum> under_way_;
  int64_t bytes_counted_again_ = 0;
};

}  // namespace tlcoord
