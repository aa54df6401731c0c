#pragma once

#include <array>

#include "common/model/blocks/residual_output.h"
#include "common/model/head_partition.h"

namespace tlcoord {

// Pre-norm causal self-attention with GQA, and optionally QK-norm, RoPE and a sliding window.
struct AttentionSpec {
  struct QkNormBuffers {
    Buffer input;  // [tokens, its heads × head_dim]
    Buffer stats;  // [tokens, its heads × 2]
  };
  // Under context parallelism, attention itself runs on all of a micro-batch's tokens and this CP rank's
  // heads.
  struct ContextBuffers {
    Buffer qkv;       // [cp × tokens, (heads + 2 × kv_heads) × head_dim]
    Buffer attended;  // [cp × tokens, heads × head_dim]
    Buffer d_attended;
    Buffer d_qkv;
    Buffer in_transit;  // as qkv, but with this rank's tokens and each CP rank's heads in turn
  };

  // Heads are this TP rank's.
  struct Buffers {
    Buffer normed;      // [tokens, hidden]
    Buffer norm_stats;  // [tokens, 2]
    Buffer qkv;         // [tokens, (heads + 2 × kv_heads) × head_dim], after QK-norm and RoPE
    QkNormBuffers query_norm;
    QkNormBuffers key_norm;
    std::array<Buffer, 2> qk_norm_scratch;  // [tokens, heads × head_dim]
    Buffer attended;                        // [tokens, heads × head_dim]
    Buffer log_sum_exp;                     // [tokens, heads]
    Buffer kv_cache;                        // [cached tokens, 2 × kv_heads × head_dim]
    ContextBuffers context;
    ResidualOutputSpec::Buffers output;
    Buffer d_attended;
    Buffer d_qkv;
    Buffer d_normed;
  };
  struct QkNorms {
    NormSpec query;
    NormSpec key;
  };

  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float score_scale = 1;
  int64_t window = 0;       // the tokens that a query sees, with its own; 0: all earlier ones
  std::optional<int> rope;  // an index into ModelSpec::ropes
  NormSpec norm;
  LinearSpec qkv;
  std::optional<QkNorms> qk_norms;
  ResidualOutputSpec output;

  HeadCounts head_counts() const { return {heads, kv_heads}; }

  void add_parameters(ParameterSpecs& parameters) const;
  Buffers buffers(ActivationArena& arena) const;
  BlockCost cost(int64_t sequence_length) const;
  std::optional<std::string> tp_problem(int tp) const;
};

}  // namespace tlcoord
