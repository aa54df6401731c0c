#include "common/plan/ownership.h"

#include <fmt/core.h>

#include "common/base/hash.h"
#include "common/plan/settings.h"
#include "common/plan/shard_moves.h"
#include "proto/job/communication.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMostAtOnce = 4 << 20;  // elements of offloaded state, or of residuals in one entry
constexpr int64_t kLeastOffloadTurns = int64_t{16} * kOffloadBuffers;

// A run of a shard is up to three boxes: the end of a row, whole rows, and the beginning of one.
void add_boxes(const ParameterShard& shard, Range run, std::vector<OwnedBox>& boxes) {
  const int64_t width = shard.box.cols.size();
  while (!run.empty()) {
    const int64_t row = shard.box.rows.begin + (run.begin - shard.offset) / width;
    const int64_t col = (run.begin - shard.offset) % width;
    const int64_t rows = col == 0 ? std::max<int64_t>(1, run.size() / width) : 1;
    const int64_t first = shard.box.cols.begin + col;
    boxes.push_back({shard.spec.name,
                     {{row, row + rows}, {first, first + std::min(width - col, run.size())}},
                     run.begin});
    run.begin = boxes.back().span().end;
  }
}

}  // namespace

StoredRuns updated_runs(const v1::Plan& plan, const ParameterLayout& layout, Coordinate at) {
  if (!shards_optimizer(plan)) return StoredRuns({{0, layout.elements}});
  std::vector<Range> runs;
  for (const Bucket& bucket : cut_into_buckets(plan, layout))
    runs.push_back(zero_shard_of(bucket.span, plan, at, bucket.kind));
  std::ranges::reverse(runs);
  return StoredRuns(std::move(runs));
}

OptimizerLayout lay_out_optimizer(const v1::Plan& plan, const ParameterLayout& layout) {
  const int64_t elements = size_of_zero_shard(plan, layout.segments);
  const Role first_role = stored_dtype(plan) == DType::kFloat32 ? Role::kFirstMoment : Role::kWeight;
  if (plan.offload() == v1::OFFLOAD_NONE) return {first_role, elements, elements};
  return {first_role, elements, std::min(kMostAtOnce, round_up(ceil_div(elements, kLeastOffloadTurns), 64)),
          kOffloadBuffers};
}

Ownership ownership_of(const v1::Plan& plan, const ParameterLayout& layout, Coordinate at) {
  Ownership owned;
  if (!replicas_differ(plan)) {
    for (const ParameterShard& shard : layout.shards) {
      if (shard.owned) owned.weights.push_back({shard.spec.name, shard.box, shard.offset});
    }
    return owned;
  }
  // The ranks that hold the same shard each save a part of it.
  const StoredRuns updated = updated_runs(plan, layout, at);
  for (const Segment& segment : layout.segments) {
    for (const Range whole_run : updated.parts_of(segment.span)) {
      const Range run =
          part_of(whole_run, zero_copies(plan, segment.kind), data_place(plan, at, segment.kind).copy);
      for (const ParameterShard& shard : layout.shards_in(run)) {
        if (shard.is_original) add_boxes(shard, intersect(run, shard.span()), owned.weights);
      }
    }
  }
  const int64_t residuals = lay_out_sync(plan, layout).residual_elements();
  for (int64_t index = 0; index < ceil_div(residuals, kMostAtOnce); ++index) {
    // A tensor for each part, since a shard's coordinates have 32 bits.
    const Range part = chunk(residuals, kMostAtOnce, index);
    owned.residuals.push_back(
        {fmt::format("{}.{}.{}.{}", data_place(plan, at).index, at[Axis::kTp], at[Axis::kPp], index),
         {{0, 1}, {0, part.size()}},
         part.begin});
  }
  return owned;
}

int64_t shard_bytes(const v1::Plan& plan, const ParameterLayout& layout) {
  constexpr int64_t kHeaderBytesPerBox = 1024;
  constexpr int64_t kBytesPerElement = kRoles.size() * kFloatBytes;
  if (!replicas_differ(plan))
    return kBytesPerElement * layout.elements + kHeaderBytesPerBox * std::ssize(layout.shards);
  const int64_t residuals = lay_out_sync(plan, layout).residual_elements();
  const int64_t runs =
      std::max(std::ssize(updated_runs(plan, layout, {}).runs()), std::ssize(layout.segments));
  const int64_t boxes = std::ssize(layout.shards) + 3 * runs + ceil_div(residuals, kMostAtOnce);
  int64_t bytes = residuals * kFloatBytes + kHeaderBytesPerBox * boxes;
  for (const Segment& segment : layout.segments)
    bytes += kBytesPerElement * segment.span.size() / data_ranks(plan, segment.kind);
  return bytes;
}

uint64_t model_shard_fingerprint(const v1::Plan& plan, Coordinate at) {
  const ParameterLayout layout = lay_out_parameters(plan, at);
  std::string facts = fmt::format("{} {} {} {} {}", zero_stage(plan), int{plan.offload()},
                                  int{plan.precision()}, layout.elements, layout.frozen_bytes);
  const auto buffers = lay_out_shard_buffers(plan, layout).size;
  facts += fmt::format(" {} {} {}", buffers.weight_bytes, buffers.gradient_elements, has_residuals(plan));
  const auto add = [&](const ParameterSpec& spec, const Box& box, int64_t offset) {
    facts += fmt::format(" {} {} {} {} {} {}", spec.name, box.rows.begin, box.rows.end, box.cols.begin,
                         box.cols.end, offset);
  };
  for (const ParameterShard& shard : layout.shards) add(shard.spec, shard.box, shard.offset);
  for (const FrozenShard& shard : layout.frozen) add(shard.spec, shard.box, shard.offset_bytes);
  const StoredRuns updated = updated_runs(plan, layout, at);
  for (const Range run : updated.runs()) facts += fmt::format(" {}-{}", run.begin, run.end);
  for (const Segment& segment : layout.frozen_segments)
    facts += fmt::format(" {}", zero_shard_of(segment.span, plan, at, segment.kind).begin);
  return checksum(facts);
}

std::string residuals_fingerprint(const v1::Plan& plan) {
  if (!has_residuals(plan)) return "";
  const v1::Compression& compression = plan.communication().compression();
  std::string facts = fmt::format("{} {} {} {} {}", data_ranks(plan), plan.tp(), int{compression.type()},
                                  keeps_errors(plan), compression.rank());
  for (int stage = 0; stage < plan.pp(); ++stage) {
    for (const ModelChunk& each : chunks_of(plan, stage))
      facts += fmt::format(" {}:{}", stage, each.layers.end);
  }
  if (expert_ranks(plan) > 1) facts += fmt::format(" ep {}", plan.ep());
  return to_hex(checksum(facts));
}

}  // namespace tlcoord
