#pragma once

#include "common/model/blocks/attention.h"
#include "worker/engine/model/block.h"

namespace tlcoord {

// The all-to-alls of context parallelism, as in DeepSpeed-Ulysses. Outside attention a CP rank has a run of
// the tokens and all heads (*by token*). Within attention it has all tokens and some of the heads (*by
// head*). So every rank has the same work under any mask, and the attention kernels need not know about it.
class ContextExchange {
 public:
  ContextExchange(const Frame& frame, const AttentionSpec::ContextBuffers& buffers)
      : frame_(frame), in_transit_(buffers.in_transit), tables_(frame.workspace.layout().head_tables) {}

  void deal_qkv(Tensor by_token, Tensor by_head) const { deal(tables_.deal_qkv, by_token, by_head); }
  void deal_d_attended(Tensor by_token, Tensor by_head) const {
    deal(tables_.deal_queries, by_token, by_head);
  }
  void collect_attended(Tensor by_head, Tensor by_token) const;
  void collect_d_qkv(Tensor by_head, Tensor by_token) const {
    collect(frame_.whole(tables_.collect_qkv), by_head, by_token);
  }

 private:
  void deal(const Buffer& table, Tensor by_token, Tensor by_head) const;
  void collect(Tensor table, Tensor by_head, Tensor by_token) const;
  void all_to_all(Tensor from, Tensor to) const;
  Tensor in_transit_like(Tensor by_head) const;

  const Frame& frame_;
  const Buffer& in_transit_;
  const HeadTableBuffers& tables_;
};

}  // namespace tlcoord
