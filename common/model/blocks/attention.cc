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
  const HeadCounts own = head_counts().on_tp_rank(shape.tp);
  const HeadCounts attending = own.on_cp_rank(shape.cp);
  const int64_t all_tokens = shape.cp * shape.tokens;
  const int64_t qkv_size = own.in_qkv() * head_dim;
  Buffers at{.normed = arena.saved_hidden("attention.normed", retention_of_input(qkv), norm.size),
             .norm_stats = arena.saved_norm_stats("attention.norm_stats", Retention::kCheap),
             .qkv = arena.saved("qkv", shape.cp > 1 ? Retention::kNever : Retention::kCostly, qkv_size),
             .attended = arena.saved("attended", Retention::kCostly, own.heads * head_dim),
             .log_sum_exp =
                 arena.saved("log_sum_exp", Retention::kCostly, all_tokens, attending.heads, DType::kFloat32),
             .output = output.buffers(arena, "attention.projected", "attention.post_norm_stats"),
             .d_attended = arena.gradient("d_attended", own.heads * head_dim),
             .d_qkv = arena.gradient("d_qkv", qkv_size),
             .d_normed = arena.gradient("d_normed", shape.hidden_rows(), norm.size)};
  if (shape.cp > 1) {
    const int64_t qkv_cols = attending.in_qkv() * head_dim;
    const int64_t attended_cols = attending.heads * head_dim;
    at.context = {.qkv = arena.saved("context.qkv", Retention::kCostly, all_tokens, qkv_cols, shape.dtype),
                  .attended = arena.saved("context.attended", Retention::kCostly, all_tokens, attended_cols,
                                          shape.dtype),
                  .d_attended = arena.gradient("context.d_attended", all_tokens, attended_cols),
                  .d_qkv = arena.gradient("context.d_qkv", all_tokens, qkv_cols),
                  .in_transit = arena.temporary("context.in_transit", all_tokens, qkv_cols, shape.dtype)};
  }
  if (qk_norms) {
    at.query_norm = {
        arena.saved("queries", Retention::kCostly, own.heads * head_dim),
        arena.saved("query_stats", Retention::kCostly, shape.tokens, own.heads * 2, DType::kFloat32)};
    at.key_norm = {
        arena.saved("keys", Retention::kCostly, own.kv_heads * head_dim),
        arena.saved("key_stats", Retention::kCostly, shape.tokens, own.kv_heads * 2, DType::kFloat32)};
    at.qk_norm_scratch = {arena.temporary("qk_norm.0", own.heads * head_dim),
                          arena.temporary("qk_norm.1", own.heads * head_dim)};
  }
  if (shape.mode == Mode::kDecoding)
    at.kv_cache = arena.permanent(shape.cached_tokens, 2 * own.kv_heads * head_dim, shape.dtype);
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
  if (kv_heads % tp != 0 && tp % kv_heads != 0)
    return fmt::format("tp {} does not divide the model's {}, and is no multiple of them", tp,
                       count_of(kv_heads, "KV head"));
  return std::nullopt;
}

}  // namespace tlcoord
