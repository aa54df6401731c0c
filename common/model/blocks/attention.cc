#include "common/model/blocks/attention.h"

#include <fmt/core.h>

#include "common/base/text.h"

namespace tlcoord {

void AttentionSpec::add_parameters(ParameterSpecs& parameters) const {
  norm.add_parameters(parameters);
  if (qk_norms) {
    qk_norms->query.add_parameters(parameters);
    qk_norms->key.add_parameters(parameters);
  }
  qkv.add_parameters(parameters);
  output.add_parameters(parameters);
}

AttentionSpec::Buffers AttentionSpec::buffers(ActivationArena& arena) const {
  const PassShape& shape = arena.shape();
  const int64_t own_heads = heads / shape.tp;
  const int64_t own_kv_heads = kv_heads / shape.tp;
  const int64_t qkv_size = qkv.output_size() / shape.tp;
  Buffers at{.normed = arena.saved("attention.normed", retention_of_input(qkv), norm.size),
             .norm_stats = arena.saved("attention.norm_stats", Retention::kCheap, 2, DType::kFloat32),
             .qkv = arena.saved("qkv", Retention::kCostly, qkv_size),
             .attended = arena.saved("attended", Retention::kCostly, own_heads * head_dim),
             .log_sum_exp = arena.saved("log_sum_exp", Retention::kCostly, own_heads, DType::kFloat32),
             .output = output.buffers(arena, "attention.projected", "attention.post_norm_stats"),
             .d_attended = arena.gradient("d_attended", own_heads * head_dim),
             .d_qkv = arena.gradient("d_qkv", qkv_size),
             .d_normed = arena.gradient("d_normed", norm.size)};
  if (qk_norms) {
    at.query_norm = {arena.saved("queries", Retention::kCostly, own_heads * head_dim),
                     arena.saved("query_stats", Retention::kCostly, own_heads * 2, DType::kFloat32)};
    at.key_norm = {arena.saved("keys", Retention::kCostly, own_kv_heads * head_dim),
                   arena.saved("key_stats", Retention::kCostly, own_kv_heads * 2, DType::kFloat32)};
    at.qk_norm_scratch = {arena.temporary("qk_norm.0", own_heads * head_dim),
                          arena.temporary("qk_norm.1", own_heads * head_dim)};
  }
  if (shape.mode == Mode::kDecoding)
    at.kv_cache = arena.permanent(shape.cached_tokens, 2 * own_kv_heads * head_dim, shape.cache_dtype);
  return at;
}

BlockCost AttentionSpec::cost(int64_t sequence_length) const {
  const auto length = static_cast<double>(sequence_length);
  const auto scores_within = [&](double reach) {
    const double keys_per_query = reach - reach * reach / (2 * length);
    return ScoreCost{heads * keys_per_query, heads * keys_per_query * head_dim};
  };
  BlockCost cost{.blocks = 1,
                 .weights = qkv.weights(),
                 .matmul_work = qkv.weights(),
                 .adapter_weights = qkv.adapter_weights(),
                 .replicated_traffic = 6.0 * norm.size,
                 .sharded_traffic = 8.0 * heads * head_dim,
                 .causal = scores_within(length),
                 .windowed = scores_within(window > 0 ? std::min<double>(window, length) : length),
                 .backward_all_reduces = 1};
  return cost += output.cost();
}

std::optional<std::string> AttentionSpec::tp_problem(int tp) const {
  if (heads % tp != 0)
    return fmt::format("tp {} does not divide the model's {}", tp, count_of(heads, "attention head"));
  if (kv_heads % tp != 0)
    return fmt::format("tp {} does not divide the model's {}", tp, count_of(kv_heads, "KV head"));
  return std::nullopt;
}

}  // namespace tlcoord
