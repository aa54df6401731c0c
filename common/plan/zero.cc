#include "common/plan/zero.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/base/error.h"
#include "common/plan/mesh.h"
#include "common/plan/settings.h"
#include "proto/job/communication.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

// How many replicas apart two holders of such a weight are.
int replica_stride(const v1::Plan& plan, WeightKind kind) {
  return kind == WeightKind::kExpert ? expert_ranks(plan) : 1;
}

// `count` of the data ranks that go with `rank`, from index `first` on and `step` apart.
std::vector<int> data_ranks_from(const v1::Plan& plan, int rank, WeightKind kind, int first, int step,
                                 int count) {
  const Mesh mesh = Mesh::of(plan);
  const int cp = context_ranks(plan);
  const int stride = replica_stride(plan, kind);
  const Coordinate at = mesh.coordinate_of(rank);
  std::vector<int> ranks;
  for (int index = first; std::ssize(ranks) < count; index += step) {
    const int replica = index / cp * stride + at[Axis::kDp] % stride;
    ranks.push_back(mesh.rank_at(at.with(Axis::kDp, replica).with(Axis::kCp, index % cp)));
  }
  return ranks;
}

}  // namespace

int zero_stage(const v1::Plan& plan) {
  return std::max(plan.zero(), plan.communication().sync() == v1::SYNC_REDUCE_SCATTER ? 1 : 0);
}

int context_ranks(const v1::Plan& plan) { return std::max(1, plan.cp()); }

int expert_ranks(const v1::Plan& plan) { return std::max(1, plan.ep()); }

int data_ranks(const v1::Plan& plan, WeightKind kind) {
  return plan.dp() / replica_stride(plan, kind) * context_ranks(plan);
}

int zero_shards(const v1::Plan& plan, WeightKind kind) {
  if (!shards_optimizer(plan)) return 1;
  const int replicas = plan.zero_group() != 0 ? plan.zero_group() : plan.dp();
  return replicas / std::gcd(replicas, replica_stride(plan, kind)) * context_ranks(plan);
}

DataPlace data_place(const v1::Plan& plan, Coordinate at, WeightKind kind) {
  const int index = at[Axis::kDp] / replica_stride(plan, kind) * context_ranks(plan) + at[Axis::kCp];
  const int shards = zero_shards(plan, kind);
  return {index, index % shards, index / shards};
}

std::vector<int> zero_group_of(const v1::Plan& plan, int rank, WeightKind kind) {
  const DataPlace place = data_place(plan, Mesh::of(plan).coordinate_of(rank), kind);
  return data_ranks_from(plan, rank, kind, place.index - place.shard, 1, zero_shards(plan, kind));
}

std::vector<int> same_shard_as(const v1::Plan& plan, int rank, WeightKind kind) {
  const DataPlace place = data_place(plan, Mesh::of(plan).coordinate_of(rank), kind);
  return data_ranks_from(plan, rank, kind, place.shard, zero_shards(plan, kind), zero_copies(plan, kind));
}

Range zero_shard_of(Range span, const v1::Plan& plan, Coordinate at, WeightKind kind) {
  return part_of(span, zero_shards(plan, kind), data_place(plan, at, kind).shard);
}

DType stored_dtype(const v1::Plan& plan) {
  return shards_weights(plan) && plan.offload() == v1::OFFLOAD_NONE ? DType::kFloat32 : working_dtype(plan);
}

StoredRuns::StoredRuns(std::vector<Range> runs) : runs_(std::move(runs)) {
  for (const Range run : runs_) places_.push_back(std::exchange(size_, size_ + run.size()));
}

std::vector<Range> StoredRuns::parts_of(Range span) const {
  std::vector<Range> parts;
  auto run = std::ranges::upper_bound(runs_, span.begin, {}, &Range::end);
  for (; run != runs_.end() && run->begin < span.end; ++run) parts.push_back(intersect(*run, span));
  return parts;
}

Range StoredRuns::place_of(Range span) const {
  const auto run = std::ranges::upper_bound(runs_, span.begin, {}, &Range::end);
  TL_ASSERT(run != runs_.end() && run->begin <= span.begin && span.end <= run->end);
  const int64_t first = places_[run - runs_.begin()] + span.begin - run->begin;
  return {first, first + span.size()};
}

}  // namespace tlcoord
