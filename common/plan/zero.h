#pragma once

#include <vector>

#include "common/base/arithmetic.h"
#include "common/base/dtype.h"
#include "common/model/axis.h"
#include "proto/forward.h"

// How the ranks that run the same part of the model divide its state.
//
// Those are the dp × cp *data ranks*: they see different tokens, so their gradients are summed. ZeRO cuts the
// state into shards, one for each rank of a *ZeRO group*. With HSDP there are several such groups, and so
// several copies of each shard. Without ZeRO, every data rank is a group of its own.
//
// Under expert parallelism only every ep-th replica has a given expert. The data ranks of an expert's weights
// are only the ranks of those replicas, and ZeRO divides the weights among these.
namespace tlcoord {

// 1 shards the optimizer state, 2 the gradients too, and 3 the weights too.
int zero_stage(const v1::Plan& plan);
inline bool shards_optimizer(const v1::Plan& plan) { return zero_stage(plan) >= 1; }
inline bool shards_gradients(const v1::Plan& plan) { return zero_stage(plan) >= 2; }
inline bool shards_weights(const v1::Plan& plan) { return zero_stage(plan) >= 3; }

// Without expert parallelism, all weights count as dense.
enum class WeightKind { kDense, kExpert };

int context_ranks(const v1::Plan& plan);  // cp
int expert_ranks(const v1::Plan& plan);   // ep
int data_ranks(const v1::Plan& plan, WeightKind kind = WeightKind::kDense);
int zero_shards(const v1::Plan& plan, WeightKind kind = WeightKind::kDense);
inline int zero_copies(const v1::Plan& plan, WeightKind kind = WeightKind::kDense) {
  return data_ranks(plan, kind) / zero_shards(plan, kind);
}

// A rank's place among the data ranks.
struct DataPlace {
  int index = 0;
  int shard = 0;
  int copy = 0;
};
DataPlace data_place(const v1::Plan& plan, Coordinate at, WeightKind kind = WeightKind::kDense);
// The ranks of a rank's ZeRO group, by shard.
std::vector<int> zero_group_of(const v1::Plan& plan, int rank, WeightKind kind);
// The ranks that hold the same shard as it does, by copy.
std::vector<int> same_shard_as(const v1::Plan& plan, int rank, WeightKind kind);
// The shard of `span` that the rank at `at` has.
Range zero_shard_of(Range span, const v1::Plan& plan, Coordinate at, WeightKind kind);

// Of the trained weights as a rank stores them. ZeRO-3 rounds the fp32 weights while it gathers them, and so
// needs no bf16 copy, unless those are offloaded.
DType stored_dtype(const v1::Plan& plan);

// The runs of an arena that one rank stores, one after the other.
class StoredRuns {
 public:
  StoredRuns() = default;
  explicit StoredRuns(std::vector<Range> runs);

  const std::vector<Range>& runs() const { return runs_; }
  int64_t size() const { return size_; }
  // What of `span` lies in the runs.
  std::vector<Range> parts_of(Range span) const;
  // Where `span`, which lies within one run, is stored.
  Range place_of(Range span) const;

 private:
  std::vector<Range> runs_;
  std::vector<int64_t> places_;  // by run
  int64_t size_ = 0;
};

// Part `index` of `span` cut into `parts`.
constexpr Range part_of(Range span, int parts, int index) {
  const Range part = even_share(span.size(), parts, index);
  return {span.begin + part.begin, span.begin + part.end};
}

}  // namespace tlcoord
