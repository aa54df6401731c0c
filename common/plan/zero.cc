#include "common/plan/zero.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/plan/mesh.h"
#include "common/plan/settings.h"
#include "proto/job/communication.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

// `count` of the data ranks that go with `rank`, from index `first` on and `step` apart.
std::vector<int> data_ranks_from(const v1::Plan& plan, int rank, int first, int step, int count) {
  const Mesh mesh = Mesh::of(plan);
  const int cp = context_ranks(plan);
  const Coordinate at = mesh.coordinate_of(rank);
  std::vector<int> ranks;
  for (int index = first; std::ssize(ranks) < count; index += step)
    ranks.push_back(mesh.rank_at(at.with(Axis::kDp, index / cp).with(Axis::kCp, index % cp)));
  return ranks;
}

std::vector<Range> shard_of_each(std::vector<Range> spans, int shards, int shard) {
  for (Range& span : spans) span = part_of(span, shards, shard);
  return spans;
}

}  // namespace

int zero_stage(const v1::Plan& plan) {
  return std::max(plan.zero(), plan.communication().sync() == v1::SYNC_REDUCE_SCATTER ? 1 : 0);
}

int context_ranks(const v1::Plan& plan) { return std::max(1, plan.cp()); }

int data_ranks(const v1::Plan& plan) { return plan.dp() * context_ranks(plan); }

int zero_shards(const v1::Plan& plan) {
  if (!shards_optimizer(plan)) return 1;
  return (plan.zero_group() != 0 ? plan.zero_group() : plan.dp()) * context_ranks(plan);
}

DataPlace data_place(const v1::Plan& plan, Coordinate at) {
  const int index = at[Axis::kDp] * context_ranks(plan) + at[Axis::kCp];
  return {index, index % zero_shards(plan), index / zero_shards(plan)};
}

std::vector<int> zero_group_of(const v1::Plan& plan, int rank) {
  const DataPlace place = data_place(plan, Mesh::of(plan).coordinate_of(rank));
  return data_ranks_from(plan, rank, place.index - place.shard, 1, zero_shards(plan));
}

std::vector<int> same_shard_as(const v1::Plan& plan, int rank) {
  const DataPlace place = data_place(plan, Mesh::of(plan).coordinate_of(rank));
  return data_ranks_from(plan, rank, place.shard, zero_shards(plan), zero_copies(plan));
}

DType stored_dtype(const v1::Plan& plan) {
  return shards_weights(plan) && plan.offload() == v1::OFFLOAD_NONE ? DType::kFloat32 : working_dtype(plan);
}

StoredRuns::StoredRuns(std::vector<Range> runs) : runs_(std::move(runs)) {
  for (const Range run : runs_) places_.push_back(std::exchange(size_, size_ + run.size()));
}

StoredRuns::StoredRuns(const std::vector<Range>& spans, int shards, int shard)
    : StoredRuns(shard_of_each(spans, shards, shard)) {}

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
