#pragma once

#include <vector>

#include <span>

#include "common/base/attention_tiling.h"
#include "common/model/nonlinearity.h"
#include "worker/engine/device/sampling.h"
#include "worker/engine/device/tensor.h"

namespace tlcoord {

// A target that adds nothing to the loss or the gradients.
inline constexpr int32_t kIgnoredTarget = -1;
// For an embedding table whose rows all get a gradient.
inline constexpr int32_t kNoPaddingId = -1;

// A parameter, and the fp32 sum of its gradients so far. A frozen parameter has no gradient.
struct Weight {
  Tensor value;
  Tensor gradient;
};

// Some columns of a tensor, as they enter a matmul.
struct MatrixView {
  MatrixView(const Tensor& all) : whole(all), cols{0, all.cols} {}
  MatrixView(const Tensor& all, Range some) : whole(all), cols(some) {}

  MatrixView transposed() const {
    MatrixView result = *this;
    result.is_transposed = true;
    return result;
  }

  Tensor whole;
  Range cols;
  bool is_transposed = false;
};

struct AttentionShape {
  int64_t sequence_length = 0;  // of every sequence, or if they are packed the most; not used with a KV cache
  int64_t heads = 0;
  float scale = 1;     // of the scores
  int64_t group = 1;   // GQA: the neighbouring query heads that share one KV head
  int64_t window = 0;  // sliding window: the tokens that a query sees, with its own; 0: all earlier ones
  // Packed sequences, which lie end to end.
  std::span<const int32_t> packed_lengths;  // on the host
  Tensor regrouping;  // bytes that a GPU needs for them; see common/base/attention_tiling.h

  int64_t kv_heads() const { return heads / group; }
  int64_t head_dim_in(const Tensor& qkv) const { return qkv.cols / (heads + 2 * kv_heads()); }
  int64_t first_seen_by(int64_t query) const {
    return window > 0 ? std::max<int64_t>(0, query - window + 1) : 0;
  }
};

// One layer's keys and values of the sequences being generated, in an order of the device's own.
struct KvCache {
  Tensor entries;  // a row for each cached token; every sequence has the same multiple of 16
  int64_t sequences = 0;
  Tensor sequence_of;  // for each token of this pass
  Tensor position_of;
};

// A rank's logits for some tokens.
struct Logits {
  Tensor values;     // [tokens, columns]; columns past the vocabulary's are padding
  Range vocabulary;  // the token ids that the first columns stand for
  Tensor targets;
};

// The kernels of a model's forward and backward passes. Activations and weights are all fp32 or all bf16.
// Statistics and weight gradients are fp32, as is the arithmetic within a kernel. "+=" marks an output that
// is added to. An optional argument is left out by passing an empty Tensor.
//
// With fp32 activations, the frozen matrix that embed, linear or linear_input_gradient reads may be bf16 or
// fp16.
class ModelKernels {
 public:
  virtual ~ModelKernels() = default;

  // out[t] = table[ids[t] - first_id], or += if `accumulate`. An id outside the table gives zeros.
  virtual void embed(Tensor ids, Tensor table, int64_t first_id, Tensor out, bool accumulate) = 0;
  // d_table[ids[t] - first_id] += d_out[t], except where ids[t] is `padding_id`
  virtual void embed_backward(Tensor ids, Tensor d_out, int64_t first_id, int32_t padding_id,
                              Tensor d_table) = 0;

  // LayerNorm, or without a bias RMSNorm: y = normalised x × (gain_offset + gain) + bias.
  // stats[t] = (mean, 1 / standard deviation)
  virtual void norm(Tensor x, Tensor gain, float gain_offset, Tensor bias, float epsilon, Tensor y,
                    Tensor stats) = 0;
  // dx =, or += if `accumulate`; gain.gradient += and bias.gradient +=, unless they are frozen
  virtual void norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, float gain_offset, Weight bias,
                             Tensor dx, bool accumulate) = 0;

  // y = x · weightᵀ + bias + residual. The last two are optional.
  virtual void linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) = 0;
  // dx = dy · weight
  virtual void linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) = 0;
  // d_weight += dyᵀ · x
  virtual void linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight) = 0;
  // out = a · b, or += if `accumulate`. `out` is not transposed, and may be fp32 whatever the working
  // precision.
  virtual void matmul(MatrixView a, MatrixView b, MatrixView out, bool accumulate) = 0;
  // sums += the sum of x's rows, which is a bias's gradient
  virtual void add_rows(Tensor x, Tensor sums) = 0;

  // GELU in its tanh form. The backward pass turns dy into dx in place.
  virtual void gelu(Tensor x, Tensor y) = 0;
  virtual void gelu_backward(Tensor x, Tensor dy_then_dx) = 0;
  // SwiGLU or GeGLU. A row of x holds `up` and then `gate`, and y = up × function(gate).
  virtual void glu(Nonlinearity function, Tensor x, Tensor y) = 0;
  virtual void glu_backward(Nonlinearity function, Tensor x, Tensor dy, Tensor dx) = 0;

  // to += factor × from. They may be the same tensor, and may be fp32 whatever the working precision.
  virtual void add(Tensor from, float factor, Tensor to) = 0;
  virtual void scale(float factor, Tensor x) = 0;
  // x ×= factors, element by element
  virtual void multiply(Tensor factors, Tensor x) = 0;
  // x = cap × tanh(x / cap). The optional `slopes` gets the derivative.
  virtual void soft_cap(float cap, Tensor x, Tensor slopes) = 0;

  // RoPE, in place, on the first cos_sin.cols elements of each query and key head. It pairs element i with
  // element i + cos_sin.cols / 2. A row of `cos_sin` (fp32) holds a position's cosines, then its sines. The
  // backward pass is the same call on the gradient.
  virtual void rope(Tensor qkv, AttentionShape shape, Tensor cos_sin, Tensor positions, bool backward) = 0;

  // Context parallelism's change of layout. Head h of `to` = the sum of the heads sources[h, :] of `from`,
  // where -1 stands for zeros. Either tensor may stack several parts of `tokens` rows; its heads count on
  // from one part to the next.
  virtual void gather_heads(Tensor from, Tensor sources, int64_t tokens, Tensor to) = 0;

  // Compiles the fused kernels for these problems, after Device::lend_scratch. All later attention in bf16
  // must be one of them, since nothing is compiled later. Without this call a GPU's attention is chunked.
  virtual void prepare_attention(const std::vector<AttentionProblem>& problems) = 0;
  // Causal attention. A row of qkv holds every head's query, then the keys, then the values.
  virtual void attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) = 0;
  virtual void attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                  AttentionShape shape, Tensor d_qkv) = 0;
  // Adds all tokens' keys and values to the KV cache. Each query then attends to its own sequence there.
  virtual void attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) = 0;

  // stats[t] = (largest logit, sum of exp(logit - largest), the target's logit or 0)
  virtual void logit_stats(Logits logits, Tensor stats) = 0;
  // Where ranks shard the vocabulary, `all_stats` stacks the logit_stats of each. If `want_gradient`, the
  // logits become the gradient of the summed loss, and their padding zero; else they are lost. The optional
  // loss_and_count (two float64) += the summed loss and the counted tokens.
  virtual void cross_entropy(Logits logits, Tensor all_stats, bool want_gradient, Tensor loss_and_count) = 0;
  // `logits` stacks each vocabulary shard's rows. `seeds` has a uint64 for each row, which alone decides its
  // draw.
  virtual void sample_tokens(Tensor logits, const Sampling& sampling, Tensor seeds, Tensor tokens) = 0;

  // Fused kernels. Each has a default made of the plain ones, so only a device that gains from one implements
  // it.

  // gelu_backward, and d_bias += the sum of dx's rows
  virtual void gelu_and_bias_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) {
    gelu_backward(x, dy_then_dx);
    add_rows(dy_then_dx, d_bias);
  }
};

}  // namespace tlcoord
