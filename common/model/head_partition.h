#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tlcoord {

// The attention heads that one rank has.
struct HeadCounts {
  int64_t heads = 0;
  int64_t kv_heads = 0;

  int64_t group() const { return heads / kv_heads; }       // the query heads for each KV head
  int64_t in_qkv() const { return heads + 2 * kv_heads; }  // queries, keys and values

  // With more TP ranks than KV heads, each has a copy of one.
  HeadCounts on_tp_rank(int tp) const { return {heads / tp, std::max<int64_t>(1, kv_heads / tp)}; }
  // Context parallelism deals a TP rank's query heads to the CP ranks in equal runs, and fills the last runs
  // up with heads of zeros. A KV head goes to every rank that has one of its queries. Where a run cuts
  // through a GQA group, KV heads are repeated until the groups are small enough for every run to have whole
  // ones.
  HeadCounts on_cp_rank(int cp) const;
};

// Tables for ModelKernels::gather_heads, which move heads between a TP rank's own order and the order that
// has each CP rank's heads in turn. Each has `terms` entries for every head that it makes.
struct HeadTable {
  std::vector<int32_t> sources;
  int64_t terms = 1;
};

// For Q, K and V.
HeadTable deal_qkv(HeadCounts own, int cp);
// For their gradients, which sums those of a KV head's copies.
HeadTable collect_qkv(HeadCounts own, int cp);
// For the gradient of attention's output. Its first `own.heads` entries also collect that output.
HeadTable deal_queries(HeadCounts own, int cp);

}  // namespace tlcoord
