#pragma once

#include "worker/engine/device/codec_kernels.h"
#include "worker/engine/device/expert_kernels.h"
#include "worker/engine/device/model_kernels.h"
#include "worker/engine/device/optimizer_kernels.h"

// The CPU's kernels compute in fp32, whether tensors are fp32 or bf16. The order of every sum follows from
// the shapes and the SIMD width, so results do not depend on the number of threads.
namespace tlcoord {

class CpuModelKernels final : public ModelKernels {
 public:
  void embed(Tensor ids, Tensor table, int64_t first_id, Tensor out, bool accumulate) override;
  void embed_backward(Tensor ids, Tensor d_out, int64_t first_id, int32_t padding_id,
                      Tensor d_table) override;
  void norm(Tensor x, Tensor gain, float gain_offset, Tensor bias, float epsilon, Tensor y,
            Tensor stats) override;
  void norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, float gain_offset, Weight bias,
                     Tensor dx, bool accumulate) override;
  void linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) override;
  void linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) override;
  void linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight) override;
  void matmul(MatrixView a, MatrixView b, MatrixView out, bool accumulate) override;
  void add_rows(Tensor x, Tensor sums) override;
  void gelu(Tensor x, Tensor y) override;
  void gelu_backward(Tensor x, Tensor dy_then_dx) override;
  void gelu_and_bias_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) override;
  void glu(Nonlinearity function, Tensor x, Tensor y) override;
  void glu_backward(Nonlinearity function, Tensor x, Tensor dy, Tensor dx) override;
  void add(Tensor from, float factor, Tensor to) override;
  void scale(float factor, Tensor x) override;
  void multiply(Tensor factors, Tensor x) override;
  void soft_cap(float cap, Tensor x, Tensor slopes) override;
  void rope(Tensor qkv, AttentionShape shape, Tensor cos_sin, Tensor positions, bool backward) override;
  void gather_heads(Tensor from, Tensor sources, int64_t tokens, Tensor to) override;
  void attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) override;
  void attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out, AttentionShape shape,
                          Tensor d_qkv) override;
  void attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) override;
  void logit_stats(Logits logits, Tensor stats) override;
  void cross_entropy(Logits logits, Tensor all_stats, bool want_gradient, Tensor loss_and_count) override;
  void sample_tokens(Tensor logits, const Sampling& sampling, Tensor seeds, Tensor tokens) override;
  void prepare_attention(const std::vector<AttentionProblem>& /*problems*/) override {}
};

class CpuExpertKernels final : public ExpertKernels {
 public:
  void route(const Routes& routes, Tensor counts) override;
  void dispatch(Tensor x, Tensor places, Tensor weights, Tensor routed) override;
  void combine(Tensor routed, Tensor places, Tensor weights, Tensor residual, Tensor y) override;
  void for_each_batch(ExpertGroups groups, const std::function<void(const ExpertBatch&)>& kernels) override;
  void grouped_linear(Tensor x, Tensor weights, ExpertGroups groups, Tensor y) override;
  void grouped_input_gradient(Tensor dy, Tensor weights, ExpertGroups groups, Tensor dx) override;
  void grouped_weight_gradient(Tensor dy, Tensor x, ExpertGroups groups, Tensor d_weights) override;
  void dot_rows(Tensor a, Tensor b, Tensor dots) override;
  void count_choices(Tensor choices, Tensor sequence_starts, Tensor counts) override;
  void route_backward(const Routes& routes, Tensor weight_gradients, const AuxLoss& aux,
                      Tensor d_logits) override;
};

class CpuOptimizerKernels final : public OptimizerKernels {
 public:
  void add_squares(Tensor x, Tensor total) override;
  void adamw(const AdamWState& state, const AdamWStep& step) override;
};

class CpuCodecKernels final : public CodecKernels {
 public:
  void encode(Tensor values, const Encoding& encoding, Tensor packed) override;
  void decode(Tensor packed, const Encoding& encoding, Tensor sums) override;
  void orthonormalize_rows(Tensor matrix) override;
};

}  // namespace tlcoord
