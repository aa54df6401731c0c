// Attention over a cache. It is kept in blocks of 16 positions of one head, and ordered by position first, so
// that short sequences touch few of its pages.

#include <vector>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/device/cpu/cached_attention.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tlcoord::cpu::HWY_NAMESPACE {

constexpr int64_t kBlock = 16;

// One head of keys and values, as one token sees it. A block has its keys as [head dimension, 16], so that a
// vector holds the scores of several positions, and then its values as [16, head dimension].
struct CachedHead {
  CachedHead(const KvCache& cache, AttentionShape shape, int64_t t, int64_t kv_head)
      : width(cache.entries.cols / 2 / shape.kv_heads()),
        position(*row<int32_t>(cache.position_of, t)),
        between_blocks(cache.sequences * kBlock * cache.entries.cols),
        first(row(cache.entries) +
              (*row<int32_t>(cache.sequence_of, t) * shape.kv_heads() + kv_head) * 2 * kBlock * width) {
    TL_ASSERT(round_up(position + 1, kBlock) * cache.sequences <= cache.entries.rows);
  }

  float* block(int64_t at) const { return first + at / kBlock * between_blocks; }
  float* value(int64_t at) const { return block(at) + (kBlock + at % kBlock) * width; }

  int64_t width;
  int64_t position;
  int64_t between_blocks;
  float* first;
};

void store_in_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, int64_t t) {
  for (int64_t kv_head = 0; kv_head < shape.kv_heads(); ++kv_head) {
    const CachedHead head(cache, shape, t, kv_head);
    const Elements key = Elements(qkv, t) + (shape.heads + kv_head) * head.width;
    float* column = head.block(head.position) + head.position % kBlock;
    for (int64_t i = 0; i < head.width; ++i) column[i * kBlock] = key[i];
    copy_scaled(key + shape.kv_heads() * head.width, 1, head.width, head.value(head.position));
  }
}

// The scores of all positions of a block, also of those that hold no key yet.
HWY_INLINE void score_block(const float* query, const float* keys, int64_t width, float* scores) {
  const Wide d;
  for (int64_t at = 0; at < kBlock; at += lanes()) {
    const auto add_term = [&](int64_t i, auto sum) HWY_ATTR {
      return hn::MulAdd(hn::Set(d, query[i]), hn::LoadU(d, keys + i * kBlock + at), sum);
    };
    auto sum0 = hn::Zero(d), sum1 = sum0, sum2 = sum0, sum3 = sum0;
    int64_t i = 0;
    for (; i + 4 <= width; i += 4) {
      sum0 = add_term(i, sum0);
      sum1 = add_term(i + 1, sum1);
      sum2 = add_term(i + 2, sum2);
      sum3 = add_term(i + 3, sum3);
    }
    for (; i < width; ++i) sum0 = add_term(i, sum0);
    hn::StoreU(hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3)), d, scores + at);
  }
}

void attend_cached(Tensor qkv, AttentionShape shape, const KvCache& cache, int64_t t, int64_t query_head,
                   Tensor out) {
  const CachedHead head(cache, shape, t, query_head / shape.group);
  const Range seen{shape.first_seen_by(head.position), head.position + 1};
  const Range blocks{seen.begin / kBlock * kBlock, round_up(seen.end, kBlock)};
  const int64_t width = head.width;
  thread_local std::vector<float> scratch;
  float* const query = aligned_floats(scratch, 2 * width + blocks.size());
  float* const mixed = query + width;
  float* const block_scores = mixed + width;

  copy_scaled(Elements(qkv, t) + query_head * width, shape.scale, width, query);
  for (int64_t top = blocks.begin; top < blocks.end; top += kBlock) {
    if (query_head % shape.group == 0) prefetch(head.value(top), kBlock * width);
    score_block(query, head.block(top), width, block_scores + (top - blocks.begin));
  }
  float* const scores = block_scores + (seen.begin - blocks.begin);
  const float sum = exponentiate_into(scores, largest_of(scores, seen.size()), seen.size(), scores);

  std::fill_n(mixed, width, 0.0F);
  for (int64_t top = seen.begin; top < seen.end; top = round_up(top + 1, kBlock)) {
    const int64_t count = std::min(seen.end, round_up(top + 1, kBlock)) - top;
    const float* values = head.value(top);
    const float* weight = scores + (top - seen.begin);
    for_each_vector(width, [=](auto d, int64_t i) HWY_ATTR {
      auto part = hn::Zero(d);
      for (int64_t r = 0; r < count; ++r)
        part = hn::MulAdd(hn::Set(d, weight[r]), hn::LoadU(d, values + r * width + i), part);
      hn::StoreU(hn::Add(part, hn::LoadU(d, mixed + i)), d, mixed + i);
    });
  }
  copy_scaled(mixed, 1 / sum, width, Elements(out, t) + query_head * width);
}

}  // namespace tlcoord::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tlcoord {
namespace cpu {

HWY_EXPORT(store_in_cache);
HWY_EXPORT(attend_cached);

}  // namespace cpu

void CpuModelKernels::attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) {
  using namespace cpu;
  for_each_row(qkv, [&](int64_t t) { HWY_DYNAMIC_DISPATCH(store_in_cache)(qkv, shape, cache, t); });
  // KV head by KV head, since tokens differ in their work and a prompt's tokens share their keys. A token's
  // queries of one KV head follow each other, so that only the first waits for memory.
  for_each_index(shape.heads * out.rows, [&](int64_t index) {
    const int64_t t = index / shape.group % out.rows;
    const int64_t kv_head = index / shape.group / out.rows;
    HWY_DYNAMIC_DISPATCH(attend_cached)
    (qkv, shape, cache, t, kv_head * shape.group + index % shape.group, out);
  });
}

}  // namespace tlcoord
#endif
