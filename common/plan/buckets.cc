#include "common/plan/buckets.h"

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/plan/settings.h"
#include "proto/job/communication.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kFactorAlignment = 64;
constexpr int64_t kMostPlannedBuckets = 1 << 15;  // each adds boxes to a shard's header, which has a limit

int64_t bucket_elements(const v1::Plan& plan, const ParameterLayout& layout) {
  const v1::Communication& settings = plan.communication();
  const int64_t wanted = round_up(settings.bucket_bytes() / kFloatBytes, layout.granule);
  // A reduce-scatter cannot be cut up once its shards are fixed.
  if (!shards_optimizer(plan) || settings.max_chunk_bytes() == 0) return wanted;
  const int64_t granules = settings.max_chunk_bytes() / kFloatBytes / layout.granule;
  return std::min(wanted, std::max<int64_t>(1, granules) * layout.granule);
}

SumMethod method_for(const v1::Plan& plan, const Segment& segment) {
  const v1::Codec codec = segment.is_compressed ? plan.communication().compression().type() : v1::CODEC_NONE;
  const int members = data_ranks(plan, segment.kind);
  if (members == 1) return SumMethod::kDirect;
  if (codec == v1::CODEC_POWER_SGD) return SumMethod::kLowRank;
  if (plan.communication().sync() == v1::SYNC_ALL_GATHER) return SumMethod::kGathered;
  if (codec == v1::CODEC_NONE) return SumMethod::kDirect;
  if (codec == v1::CODEC_BF16) return SumMethod::kHalved;
  // With two replicas an all-gather sends no more than a reduce-scatter would, and encodes only once.
  return members == 2 && !shards_optimizer(plan) ? SumMethod::kGathered : SumMethod::kScattered;
}

int64_t buffer_bytes(const v1::Plan& plan, const Bucket& bucket, const std::vector<Factors>& factors) {
  const int64_t elements = bucket.span.size();
  const int members = data_ranks(plan, bucket.kind);
  switch (bucket.method) {
    case SumMethod::kDirect: return 0;
    case SumMethod::kHalved: return encoding_of(plan, bucket, elements).bytes();
    case SumMethod::kGathered: return members * encoding_of(plan, bucket, elements).bytes();
    case SumMethod::kScattered: return 2 * members * encoding_of(plan, bucket, elements / members).bytes();
    case SumMethod::kLowRank: break;
  }
  if (factors.empty()) return 0;
  const int64_t left = factors.back().left.end;
  const bool gathers = plan.communication().sync() == v1::SYNC_ALL_GATHER;
  return kFloatBytes * (left + (gathers ? members * std::max(left, factors.back().right.end) : 0));
}

// NCCL starts a rank's collectives in the order that they were issued, on any communicator. So the TP
// all-reduce that follows a layer's gradient buckets would wait until all but the last of them had finished.
// With one bucket for the layer it only waits for that one to start.
bool wants_whole_layers(const v1::Plan& plan, SumMethod method) {
  const v1::Communication& settings = plan.communication();
  return is_on_gpus(plan) && plan.tp() > 1 && method == SumMethod::kDirect && settings.overlap() &&
         settings.max_chunk_bytes() == 0;
}

// The lowest place that a bucket can begin without reaching below the layer that has the element at `offset`.
int64_t start_of_layer(const ModelSpec& model, const ParameterLayout& layout, int64_t offset) {
  auto shard = std::ranges::upper_bound(layout.shards, offset, {}, &ParameterShard::offset) - 1;
  while (shard != layout.shards.begin() && model.layer_around(shard->block).contains((shard - 1)->block))
    --shard;
  return round_up(shard->offset, layout.granule);
}

}  // namespace

std::vector<Bucket> cut_into_buckets(const v1::Plan& plan, const ParameterLayout& layout) {
  // From ZeRO-2 on, each segment is one block's, and is reduced whole.
  const int64_t size = shards_gradients(plan) ? layout.elements : bucket_elements(plan, layout);
  const ModelSpec model(plan.architecture());
  std::vector<Bucket> buckets;
  auto lowest = layout.shards.rbegin();
  int64_t ready = lowest->block;
  for (auto segment = layout.segments.rbegin(); segment != layout.segments.rend(); ++segment) {
    const SumMethod method = method_for(plan, *segment);
    for (int64_t end = segment->span.end; end > segment->span.begin; end = buckets.back().span.begin) {
      int64_t begin = std::max(segment->span.begin, end - size);
      if (!shards_gradients(plan) && wants_whole_layers(plan, method))
        begin = std::max(segment->span.begin, start_of_layer(model, layout, begin));
      while (lowest->offset > begin) ready = std::min(ready, (++lowest)->block);
      buckets.push_back({{begin, end}, ready, method, segment->is_compressed, segment->kind});
    }
  }
  return buckets;
}

Encoding encoding_of(const v1::Plan& plan, const Bucket& bucket, int64_t elements) {
  using Kind = Encoding::Kind;
  const v1::Compression& compression = plan.communication().compression();
  if (!bucket.is_compressed) return {Kind::kExact, elements};
  if (compression.type() == v1::CODEC_BF16) return {Kind::kBFloat16, elements};
  if (compression.type() == v1::CODEC_TOP_K) return {Kind::kTopK, elements, compression.ratio()};
  return {compression.bits() == 1 ? Kind::kOneBit : Kind::kEightBits, elements};
}

std::vector<Factors> factors_of(const v1::Plan& plan, const ParameterLayout& layout, const Bucket& bucket) {
  std::vector<Factors> all;
  if (bucket.method != SumMethod::kLowRank) return all;
  Range left;
  Range right;
  for (const ParameterShard& shard : layout.shards_in(bucket.span)) {
    if (shard.offset < bucket.span.begin) continue;
    // The space goes by what is reserved, so that it is the same throughout a tensor group.
    const int64_t cols = shard.box.cols.size();
    const int64_t rank =
        std::min({int64_t{plan.communication().compression().rank()}, shard.reserved / cols, cols});
    left = {left.end, left.end + round_up(rank * (shard.reserved / cols), kFactorAlignment)};
    right = {right.end, right.end + round_up(rank * cols, kFactorAlignment)};
    all.push_back({&shard, std::min(rank, shard.box.rows.size()), left, right});
  }
  return all;
}

int turns_of(const v1::Plan& plan, SumMethod method) {
  return method == SumMethod::kLowRank || (method == SumMethod::kScattered && !shards_optimizer(plan)) ? 2
                                                                                                       : 1;
}

SyncMemory lay_out_sync(const v1::Plan& plan, const ParameterLayout& layout) {
  SyncMemory memory{.error_elements = keeps_errors(plan) ? layout.elements : 0};
  const bool is_plain = !compresses_gradients(plan) && !shards_optimizer(plan) &&
                        plan.communication().sync() == v1::SYNC_ALL_REDUCE;
  if (is_plain || shards_gradients(plan)) return memory;
  if (layout.elements > kMostPlannedBuckets * bucket_elements(plan, layout)) {
    throw JobError("communication.bucket_size",
                   "a rank's gradients would take over {} buckets; raise communication.bucket_size, and any "
                   "max_chunk_size, to {} or more",
                   format_count(kMostPlannedBuckets),
                   format_size(2 * kFloatBytes * layout.elements / kMostPlannedBuckets));
  }
  for (const Bucket& bucket : cut_into_buckets(plan, layout)) {
    const std::vector<Factors> factors = factors_of(plan, layout, bucket);
    if (!factors.empty()) memory.factor_elements += factors.back().right.end;
    memory.buffer_bytes = std::max(memory.buffer_bytes, round_up(buffer_bytes(plan, bucket, factors), 256));
    memory.buffers = std::max(memory.buffers, turns_of(plan, bucket.method));
  }
  return memory;
}

}  // namespace tlcoord
