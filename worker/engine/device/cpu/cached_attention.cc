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
        first(Elements(cache.entries) +
              (*row<int32_t>(cache.sequence_of, t) * shape.kv_heads() + kv_head) * 2 * kBlock * width) {
    TL_ASSERT(round_up(position + 1, kBlock) * cache.sequences <= cache.entries.rows);
  }

  // Of the block that holds position `at`.
  Elements keys(int64_t at) const { return first + at / kBlock * between_blocks; }
  Elements values(int64_t at) const { return keys(at) + kBlock * width; }

  int64_t width;
  int64_t position;
  int64_t between_blocks;
  Elements first;
};

void store_in_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, int64_t t) {
  for (int64_t kv_head = 0; kv_head < shape.kv_heads(); ++kv_head) {
    const CachedHead head(cache, shape, t, kv_head);
    const Elements key = Elements(qkv, t) + (shape.heads + kv_head) * head.width;
    const int64_t place = head.position % kBlock;
    const Elements keys = head.keys(head.position);
    for (int64_t i = 0; i < head.width; ++i) keys.set(i * kBlock + place, key[i]);
    copy_scaled(key + shape.kv_heads() * head.width, 1, head.width,
                head.values(head.position) + place * head.width);
  }
}

// out += Σ factors[i] × rows[i], for `count` rows of `width`
HWY_INLINE void add_weighted_rows(const float* factors, const float* rows, int64_t count, int64_t width,
                                  float* out) {
  const Wide d;
  int64_t col = 0;
  for (; col + 2 * lanes() <= width; col += 2 * lanes()) {
    const auto add_row = [&](int64_t i, auto& left, auto& right) HWY_ATTR {
      const auto factor = hn::Set(d, factors[i]);
      left = hn::MulAdd(factor, hn::LoadU(d, rows + i * width + col), left);
      right = hn::MulAdd(factor, hn::LoadU(d, rows + i * width + col + lanes()), right);
    };
    auto left0 = hn::Zero(d), left1 = left0, left2 = left0, left3 = left0;
    auto right0 = left0, right1 = left0, right2 = left0, right3 = left0;
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
      add_row(i, left0, right0);
      add_row(i + 1, left1, right1);
      add_row(i + 2, left2, right2);
      add_row(i + 3, left3, right3);
    }
    for (; i < count; ++i) add_row(i, left0, right0);
    const auto left = hn::Add(hn::Add(left0, left1), hn::Add(left2, left3));
    const auto right = hn::Add(hn::Add(right0, right1), hn::Add(right2, right3));
    store_both(hn::Add(left, hn::LoadU(d, out + col)), hn::Add(right, hn::LoadU(d, out + col + lanes())), d,
               out + col);
  }
  for_each_vector(width - col, [=](auto tag, int64_t at) HWY_ATTR {
    const auto add_row = [=](int64_t i, auto sum) HWY_ATTR {
      return hn::MulAdd(hn::Set(tag, factors[i]), hn::LoadU(tag, rows + i * width + col + at), sum);
    };
    auto even = hn::Zero(tag), odd = even;
    for (int64_t i = 0; i + 2 <= count; i += 2) {
      even = add_row(i, even);
      odd = add_row(i + 1, odd);
    }
    if (count % 2 == 1) even = add_row(count - 1, even);
    hn::StoreU(hn::Add(hn::Add(even, odd), hn::LoadU(tag, out + col + at)), tag, out + col + at);
  });
}

// A block's keys or values in fp32. In bf16 they are widened into `scratch`, once for all queries.
HWY_INLINE const float* in_fp32(Elements block, int64_t size, float* scratch) {
  if (!block.is_bf16()) return block.fp32();
  widen(block.bf16(), size, scratch);
  return scratch;
}

// For some query heads of token t that share one KV head.
void attend_cached(Tensor qkv, AttentionShape shape, const KvCache& cache, int64_t t, Range query_heads,
                   Tensor out) {
  const CachedHead head(cache, shape, t, query_heads.begin / shape.group);
  const Range seen{shape.first_seen_by(head.position), head.position + 1};
  const Range blocks{seen.begin / kBlock * kBlock, round_up(seen.end, kBlock)};
  const int64_t width = head.width;
  const int64_t block_size = kBlock * width;
  const int64_t count = query_heads.size();
  thread_local std::vector<float> scratch;
  float* const wide = aligned_floats(scratch, block_size + count * (blocks.size() + 2 * width + 1));
  float* const scores = wide + block_size;  // [count, blocks.size()]
  float* const queries = scores + count * blocks.size();
  float* const mixed = queries + count * width;
  float* const sums = mixed + count * width;
  const auto score_at = [&](int64_t q, int64_t position) {
    return scores + q * blocks.size() + (position - blocks.begin);
  };
  // Each query prefetches its share of what is read next.
  const int64_t share = ceil_div(block_size, count);

  copy_scaled(Elements(qkv, t) + query_heads.begin * width, shape.scale, count * width, queries);
  std::fill_n(scores, count * blocks.size(), 0.0F);
  // Positions that are not seen get scores too, which are never read.
  for (int64_t top = blocks.begin; top < blocks.end; top += kBlock) {
    const float* keys = in_fp32(head.keys(top), block_size, wide);
    const Elements next = top + kBlock < blocks.end ? head.keys(top + kBlock) : head.values(blocks.begin);
    for (int64_t q = 0; q < count; ++q) {
      prefetch(next + q * share, share);
      add_weighted_rows(queries + q * width, keys, width, kBlock, score_at(q, top));
    }
  }
  for (int64_t q = 0; q < count; ++q) {
    float* const own = score_at(q, seen.begin);
    sums[q] = exponentiate_into(own, largest_of(own, seen.size()), seen.size(), own);
  }

  std::fill_n(mixed, count * width, 0.0F);
  for (int64_t top = blocks.begin; top < blocks.end; top += kBlock) {
    const Range rows{std::max(top, seen.begin), std::min(top + kBlock, seen.end)};
    const float* values = in_fp32(head.values(top) + (rows.begin - top) * width, rows.size() * width, wide);
    for (int64_t q = 0; q < count; ++q) {
      if (rows.end < seen.end) prefetch(head.values(rows.end) + q * share, share);
      add_weighted_rows(score_at(q, rows.begin), values, rows.size(), width, mixed + q * width);
    }
  }
  for (int64_t q = 0; q < count; ++q)
    copy_scaled(mixed + q * width, 1 / sums[q], width, Elements(out, t) + (query_heads.begin + q) * width);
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
  // A task takes all query heads of a KV head, unless that leaves threads idle. No result depends on it.
  const int64_t at_once = shape.kv_heads() * out.rows >= 4 * omp_get_max_threads() ? shape.group : 1;
  // Head by head, since tokens differ in their work and a prompt's tokens share their keys.
  for_each_index(shape.heads / at_once * out.rows, [&](int64_t index) {
    HWY_DYNAMIC_DISPATCH(attend_cached)
    (qkv, shape, cache, index % out.rows, chunk(shape.heads, at_once, index / out.rows), out);
  });
}

}  // namespace tlcoord
#endif
