#include "worker/engine/model/context_exchange.h"

namespace tlcoord {

void ContextExchange::collect_attended(Tensor by_head, Tensor by_token) const {
  const Tensor table = frame_.whole(tables_.deal_queries);
  const int64_t head_dim = by_head.cols * frame_.cp.size() / table.rows;
  collect(table.first_rows(by_token.cols / head_dim), by_head, by_token);
}

void ContextExchange::deal(const Buffer& table, Tensor by_token, Tensor by_head) const {
  const Tensor in_transit = in_transit_like(by_head);
  frame_.kernels.gather_heads(by_token, frame_.whole(table), frame_.batch.size, in_transit);
  all_to_all(in_transit, by_head);
}

void ContextExchange::collect(Tensor table, Tensor by_head, Tensor by_token) const {
  const Tensor in_transit = in_transit_like(by_head);
  all_to_all(by_head, in_transit);
  frame_.kernels.gather_heads(in_transit, table, frame_.batch.size, by_token);
}

void ContextExchange::all_to_all(Tensor from, Tensor to) const {
  Communicator& cp = frame_.cp;
  frame_.device.copy(cp.shard(from, cp.rank()), cp.shard(to, cp.rank()));
  cp.all_to_all(from, to, frame_.device.compute_stream());
}

Tensor ContextExchange::in_transit_like(Tensor by_head) const {
  return frame_[in_transit_].first_elements_as(by_head);
}

}  // namespace tlcoord
