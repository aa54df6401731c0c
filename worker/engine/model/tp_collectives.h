#pragma once

#include "worker/engine/model/block.h"

namespace tlcoord {

// The TP collectives at the two ends of a block. A matmul needs the hidden states of all tokens, and yields
// partial sums for all. Without sequence parallelism a rank has all tokens anyway, and an all-reduce sums.
// With it, an all-gather fetches them, and a reduce-scatter sums each rank's own.
class TpCollectives {
 public:
  // With `kBesideKernels`, a collective may still be running when its call returns, until `await`.
  enum class Timing { kAtOnce, kBesideKernels };
  explicit TpCollectives(const Frame& frame, Timing timing = Timing::kAtOnce);

  bool is_sequence_parallel() const { return buffers_[0].rows > 0; }
  // This rank's part of a tensor that has all tokens.
  Tensor own_rows(Tensor all) const;

  // Returns a tensor with all tokens, which lasts until the next gather.
  Tensor gather(Tensor own) const;
  // The same where the own rows are in place already.
  void gather_in_place(Tensor all) const;

  // Where to compute partial sums whose total is to end up in `result`.
  Tensor room_for_sums(Tensor result) const;
  // Returns this rank's rows of the total.
  Tensor sum(Tensor partial) const;
  // Waits for that total, and moves it to `result` unless it is there already.
  void deliver(Tensor total, Tensor result) const;

  void await() const { run_after(stream_, frame_.device.compute_stream()); }

 private:
  const Frame& frame_;
  const std::array<Buffer, 2>& buffers_;
  Stream& stream_;
};

}  // namespace tlcoord
