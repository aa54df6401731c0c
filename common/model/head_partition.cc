#include "common/model/head_partition.h"

#include <numeric>

#include "common/base/arithmetic.h"

namespace tlcoord {
namespace {

constexpr int32_t kNoHead = -1;

}  // namespace

HeadCounts HeadCounts::on_cp_rank(int cp) const {
  const int64_t run = ceil_div(heads, cp);
  return {run, run / std::gcd(group(), run)};
}

HeadTable deal_qkv(HeadCounts own, int cp) {
  const HeadCounts dealt = own.on_cp_rank(cp);
  HeadTable table;
  for (int rank = 0; rank < cp; ++rank) {
    // Adds a head for every `step` queries of the rank. The source has one for every `group`, from `first`
    // on.
    const auto add = [&](int64_t first, int64_t step, int64_t group) {
      for (int64_t query = rank * dealt.heads; query < (rank + 1) * dealt.heads; query += step)
        table.sources.push_back(query < own.heads ? static_cast<int32_t>(first + query / group) : kNoHead);
    };
    add(0, 1, 1);
    add(own.heads, dealt.group(), own.group());
    add(own.heads + own.kv_heads, dealt.group(), own.group());
  }
  return table;
}

HeadTable collect_qkv(HeadCounts own, int cp) {
  HeadTable table{.terms = own.group() / own.on_cp_rank(cp).group()};
  table.sources.assign(own.in_qkv() * table.terms, kNoHead);
  std::vector<int64_t> found(own.in_qkv());
  const std::vector<int32_t> dealt = deal_qkv(own, cp).sources;
  for (int32_t index = 0; index < std::ssize(dealt); ++index) {
    if (const int32_t head = dealt[index]; head != kNoHead)
      table.sources[head * table.terms + found[head]++] = index;
  }
  return table;
}

HeadTable deal_queries(HeadCounts own, int cp) {
  HeadTable table{.sources = std::vector(cp * own.on_cp_rank(cp).heads, kNoHead)};
  std::iota(table.sources.begin(), table.sources.begin() + own.heads, 0);
  return table;
}

}  // namespace tlcoord
