#include "worker/engine/device/cpu/bf16_kernels.h"

#include "worker/engine/device/cpu/widened.h"

namespace tlcoord {

using cpu::In;
using cpu::InOut;
using cpu::Out;

void Bf16CpuKernels::embed(Tensor ids, Tensor table, int64_t first_id, Tensor out, bool accumulate) {
  CpuModelKernels::embed(ids, table, first_id, InOut(out), accumulate);
}

void Bf16CpuKernels::embed_backward(Tensor ids, Tensor d_out, int64_t first_id, int32_t padding_id,
                                    Tensor d_table) {
  CpuModelKernels::embed_backward(ids, In(d_out), first_id, padding_id, d_table);
}

void Bf16CpuKernels::norm(Tensor x, Tensor gain, float gain_offset, Tensor bias, float epsilon, Tensor y,
                          Tensor stats) {
  CpuModelKernels::norm(In(x), In(gain), gain_offset, In(bias), epsilon, Out(y), stats);
}

void Bf16CpuKernels::norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, float gain_offset,
                                   Weight bias, Tensor dx, bool accumulate) {
  CpuModelKernels::norm_backward(In(dy), In(x), stats, {In(gain.value), gain.gradient}, gain_offset, bias,
                                 InOut(dx), accumulate);
}

void Bf16CpuKernels::linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) {
  CpuModelKernels::linear(In(x), weight, In(bias), In(residual), Out(y));
}

void Bf16CpuKernels::linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) {
  CpuModelKernels::linear_input_gradient(In(dy), weight, Out(dx));
}

void Bf16CpuKernels::linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight) {
  CpuModelKernels::linear_weight_gradient(In(dy), In(x), d_weight);
}

void Bf16CpuKernels::matmul(MatrixView a, MatrixView b, MatrixView out, bool accumulate) {
  const In wide_a(a.whole);
  const InOut wide_out(out.whole);
  a.whole = wide_a;
  out.whole = wide_out;
  CpuModelKernels::matmul(a, b, out, accumulate);
}

void Bf16CpuKernels::add_rows(Tensor x, Tensor sums) { CpuModelKernels::add_rows(In(x), sums); }

void Bf16CpuKernels::gelu(Tensor x, Tensor y) { CpuModelKernels::gelu(In(x), Out(y)); }

void Bf16CpuKernels::gelu_backward(Tensor x, Tensor dy_then_dx) {
  CpuModelKernels::gelu_backward(In(x), InOut(dy_then_dx));
}

void Bf16CpuKernels::glu(Nonlinearity function, Tensor x, Tensor y) {
  CpuModelKernels::glu(function, In(x), Out(y));
}

void Bf16CpuKernels::glu_backward(Nonlinearity function, Tensor x, Tensor dy, Tensor dx) {
  CpuModelKernels::glu_backward(function, In(x), In(dy), Out(dx));
}

void Bf16CpuKernels::add(Tensor from, float factor, Tensor to) {
  CpuModelKernels::add(In(from), factor, InOut(to));
}

void Bf16CpuKernels::scale(float factor, Tensor x) { CpuModelKernels::scale(factor, InOut(x)); }

void Bf16CpuKernels::multiply(Tensor factors, Tensor x) { CpuModelKernels::multiply(In(factors), InOut(x)); }

void Bf16CpuKernels::soft_cap(float cap, Tensor x, Tensor slopes) {
  CpuModelKernels::soft_cap(cap, InOut(x), Out(slopes));
}

void Bf16CpuKernels::rope(Tensor qkv, AttentionShape shape, Tensor cos_sin, Tensor positions, bool backward) {
  CpuModelKernels::rope(InOut(qkv), shape, cos_sin, positions, backward);
}

void Bf16CpuKernels::gather_heads(Tensor from, Tensor sources, int64_t tokens, Tensor to) {
  CpuModelKernels::gather_heads(In(from), sources, tokens, Out(to));
}

void Bf16CpuKernels::attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) {
  CpuModelKernels::attention(In(qkv), shape, Out(out), log_sum_exp);
}

void Bf16CpuKernels::attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                        AttentionShape shape, Tensor d_qkv) {
  CpuModelKernels::attention_backward(In(qkv), In(out), log_sum_exp, In(d_out), shape, Out(d_qkv));
}

void Bf16CpuKernels::attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) {
  CpuModelKernels::attend_to_cache(In(qkv), shape, cache, Out(out));
}

void Bf16CpuKernels::logit_stats(Logits logits, Tensor stats) {
  CpuModelKernels::logit_stats({In(logits.values), logits.vocabulary, logits.targets}, stats);
}

void Bf16CpuKernels::cross_entropy(Logits logits, Tensor all_stats, bool want_gradient,
                                   Tensor loss_and_count) {
  CpuModelKernels::cross_entropy({InOut(logits.values), logits.vocabulary, logits.targets}, all_stats,
                                 want_gradient, loss_and_count);
}

void Bf16CpuKernels::sample_tokens(Tensor logits, const Sampling& sampling, Tensor seeds, Tensor tokens) {
  CpuModelKernels::sample_tokens(In(logits), sampling, seeds, tokens);
}

// The bias's gradient is summed before dx is rounded, as on a GPU.
void Bf16CpuKernels::gelu_and_bias_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) {
  CpuModelKernels().gelu_and_bias_backward(In(x), InOut(dy_then_dx), d_bias);
}

}  // namespace tlcoord
