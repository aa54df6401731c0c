#include "worker/engine/model/tp_collectives.h"

namespace tlcoord {

TpCollectives::TpCollectives(const Frame& frame, Timing timing)
    : frame_(frame),
      buffers_(frame.workspace.layout().all_tokens),
      stream_(timing == Timing::kBesideKernels && frame.overlaps && frame.tp.size() > 1
                  ? frame.device.tp_stream()
                  : frame.device.compute_stream()) {}

Tensor TpCollectives::own_rows(Tensor all) const {
  return is_sequence_parallel() ? all.row_range(even_share(all.rows, frame_.tp.size(), frame_.tp.rank()))
                                : all;
}

Tensor TpCollectives::gather(Tensor own) const {
  if (!is_sequence_parallel()) return own;
  const Tensor all = frame_[buffers_[0]];
  frame_.device.copy(own, own_rows(all));
  gather_in_place(all);
  return all;
}

void TpCollectives::gather_in_place(Tensor all) const {
  if (!is_sequence_parallel()) return;
  run_after(frame_.device.compute_stream(), stream_);
  frame_.tp.all_gather(all, stream_);
}

// Only a backward pass needs gathered tokens and sums at once, and only training has the second buffer.
Tensor TpCollectives::room_for_sums(Tensor result) const {
  if (!is_sequence_parallel()) return result;
  return frame_[buffers_[buffers_[1].rows > 0 ? 1 : 0]];
}

Tensor TpCollectives::sum(Tensor partial) const {
  run_after(frame_.device.compute_stream(), stream_);
  if (is_sequence_parallel()) {
    frame_.tp.reduce_scatter(partial, Reduction::kSum, stream_);
  } else {
    frame_.tp.all_reduce(partial, Reduction::kSum, stream_);
  }
  return own_rows(partial);
}

void TpCollectives::deliver(Tensor total, Tensor result) const {
  await();
  if (total.data != result.data) frame_.device.copy(total, result);
}

}  // namespace tlcoord
