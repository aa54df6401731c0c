#include "worker/engine/device/cpu/bf16_cpu_device.h"

#include <memory>

#include "worker/engine/device/cpu/work.h"

namespace tlcoord {
namespace {

template <typename From, typename To>
void convert(const Tensor& from, const Tensor& to) {
  TL_ASSERT(from.elements() == to.elements());
  cpu::for_each_chunk(from.elements(), 8 * cpu::kElementsPerTask, [&](Range part) {
    const From* source = cpu::row<From>(from);
    To* target = cpu::row<To>(to);
#pragma omp simd
    for (int64_t i = part.begin; i < part.end; ++i) target[i] = To(source[i]);
  });
}

// An fp32 copy of a kernel's argument, for as long as the call lasts.
template <bool kIsRead, bool kIsWritten>
class Widened {
 public:
  explicit Widened(Tensor narrow) : narrow_(narrow), wide_(narrow) {
    if (!narrow || narrow.dtype == DType::kFloat32) return;
    values_ = std::make_unique_for_overwrite<float[]>(narrow.elements());
    wide_ = {reinterpret_cast<std::byte*>(values_.get()), DType::kFloat32, narrow.rows, narrow.cols};
    if (kIsRead) convert<BFloat16, float>(narrow_, wide_);
  }
  ~Widened() {
    if (kIsWritten && values_) convert<float, BFloat16>(wide_, narrow_);
  }

  operator Tensor() const { return wide_; }

 private:
  Tensor narrow_;
  std::unique_ptr<float[]> values_;
  Tensor wide_;
};

using In = Widened<true, false>;
using Out = Widened<false, true>;
using InOut = Widened<true, true>;

}  // namespace

void Bf16CpuDevice::copy(Tensor from, Tensor to) {
  from.dtype == to.dtype ? CpuDevice::copy(from, to) : convert<float, BFloat16>(from, to);
}

void Bf16CpuDevice::embed(Tensor tokens, Tensor table, int64_t first_token, Tensor positions,
                          int64_t sequence_length, Tensor out) {
  CpuDevice::embed(tokens, In(table), first_token, In(positions), sequence_length, Out(out));
}

void Bf16CpuDevice::embed_backward(Tensor tokens, Tensor d_out, int64_t first_token, int64_t sequence_length,
                                   Tensor d_table, Tensor d_positions) {
  CpuDevice::embed_backward(tokens, In(d_out), first_token, sequence_length, d_table, d_positions);
}

void Bf16CpuDevice::layer_norm(Tensor x, Tensor gain, Tensor bias, float epsilon, Tensor y, Tensor stats) {
  CpuDevice::layer_norm(In(x), In(gain), In(bias), epsilon, Out(y), stats);
}

void Bf16CpuDevice::layer_norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, Tensor d_bias,
                                        Tensor dx, bool accumulate) {
  CpuDevice::layer_norm_backward(In(dy), In(x), stats, {In(gain.value), gain.gradient}, d_bias, InOut(dx),
                                 accumulate);
}

void Bf16CpuDevice::linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) {
  CpuDevice::linear(In(x), In(weight), In(bias), In(residual), Out(y));
}

void Bf16CpuDevice::linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) {
  CpuDevice::linear_input_gradient(In(dy), In(weight), Out(dx));
}

void Bf16CpuDevice::linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight, Tensor d_bias) {
  CpuDevice::linear_weight_gradient(In(dy), In(x), d_weight, d_bias);
}

void Bf16CpuDevice::gelu(Tensor x, Tensor y) { CpuDevice::gelu(In(x), Out(y)); }

void Bf16CpuDevice::gelu_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) {
  CpuDevice::gelu_backward(In(x), InOut(dy_then_dx), d_bias);
}

void Bf16CpuDevice::swiglu(Tensor x, Tensor y) { CpuDevice::swiglu(In(x), Out(y)); }

void Bf16CpuDevice::swiglu_backward(Tensor x, Tensor dy, Tensor dx) {
  CpuDevice::swiglu_backward(In(x), In(dy), Out(dx));
}

void Bf16CpuDevice::rotate(Tensor qkv, AttentionShape shape, Tensor angles, Tensor positions, bool backward) {
  CpuDevice::rotate(InOut(qkv), shape, angles, positions, backward);
}

void Bf16CpuDevice::attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) {
  CpuDevice::attention(In(qkv), shape, Out(out), log_sum_exp);
}

void Bf16CpuDevice::attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                       AttentionShape shape, Tensor d_qkv) {
  CpuDevice::attention_backward(In(qkv), In(out), log_sum_exp, In(d_out), shape, Out(d_qkv));
}

void Bf16CpuDevice::attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) {
  CpuDevice::attend_to_cache(In(qkv), shape, cache, Out(out));
}

void Bf16CpuDevice::pick_tokens(Tensor logits, const Sampling& sampling, Tensor keys, Tensor tokens) {
  CpuDevice::pick_tokens(In(logits), sampling, keys, tokens);
}

void Bf16CpuDevice::logit_stats(Logits logits, Tensor stats) {
  CpuDevice::logit_stats({In(logits.values), logits.vocabulary, logits.targets}, stats);
}

void Bf16CpuDevice::cross_entropy(Logits logits, Tensor all_stats, bool want_gradient,
                                  Tensor loss_and_count) {
  CpuDevice::cross_entropy({InOut(logits.values), logits.vocabulary, logits.targets}, all_stats,
                           want_gradient, loss_and_count);
}

}  // namespace tlcoord
