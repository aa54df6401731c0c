#pragma once

#include <memory>

#include "worker/engine/device/stream.h"
#include "worker/engine/device/tensor.h"

namespace tlcoord {

using DeviceMemory = std::shared_ptr<std::byte>;

// A target that adds nothing to the loss or the gradients.
inline constexpr int32_t kIgnoredTarget = -1;

// A parameter and the sum of its gradients so far.
struct Weight {
  Tensor value;
  Tensor gradient;
};

struct AttentionShape {
  int64_t sequence_length = 0;
  int64_t heads = 0;
  float scale = 1;
};

struct AdamWStep {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double max_gradient_norm = 0;  // 0: no clipping
  int64_t step = 1;
  // One float64 each, on the device, so that the host need not wait for them. Gradients are sums over
  // tokens; the update divides by their count.
  Tensor token_count;
  Tensor gradient_squares;
};

// Memory, streams and the engine's kernels. Kernels run in order on the compute stream, and give the same
// bits for the same input. "+=" marks an output that is added to. An empty Tensor leaves a term out.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceMemory allocate(int64_t bytes) = 0;  // zeroed, and aligned to 256 bytes
  virtual Stream& compute_stream() = 0;
  virtual Stream& communication_stream() = 0;

  virtual void upload(const void* host, Tensor to) = 0;  // `host` is free again on return
  virtual void download(Tensor from, void* host) = 0;    // waits for the compute stream
  virtual void copy(Tensor from, Tensor to) = 0;

  // out[t] = table[tokens[t] - first_token] + positions[t % sequence_length]. A token outside the table adds
  // nothing.
  virtual void embed(Tensor tokens, Tensor table, int64_t first_token, Tensor positions,
                     int64_t sequence_length, Tensor out) = 0;
  // d_table +=, d_positions +=
  virtual void embed_backward(Tensor tokens, Tensor d_out, int64_t first_token, int64_t sequence_length,
                              Tensor d_table, Tensor d_positions) = 0;

  // stats[t] = (mean, 1 / deviation)
  virtual void layer_norm(Tensor x, Tensor gain, Tensor bias, float epsilon, Tensor y, Tensor stats) = 0;
  // dx +=, or = unless `accumulate`; the gradients of gain and bias +=
  virtual void layer_norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, Tensor d_bias, Tensor dx,
                                   bool accumulate) = 0;

  // y = x · weightᵀ + bias + residual
  virtual void linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) = 0;
  // dx = dy · weight
  virtual void linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) = 0;
  // d_weight += dyᵀ · x; d_bias += the sum of dy's rows
  virtual void linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight, Tensor d_bias) = 0;

  // The tanh form.
  virtual void gelu(Tensor x, Tensor y) = 0;
  virtual void gelu_backward(Tensor x, Tensor dy_then_dx) = 0;

  // Causal. A row of qkv holds every head's query, then the keys, then the values.
  virtual void attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) = 0;
  virtual void attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                  AttentionShape shape, Tensor d_qkv) = 0;

  // Cross-entropy over a vocabulary split among ranks, in two halves around one all-gather.
  // stats[t] = (largest logit, sum of exp(logit - largest), the target's logit or 0). `logits` is left
  // holding whatever the second half needs.
  virtual void cross_entropy_begin(Tensor logits, Tensor targets, int64_t first_token, Tensor stats) = 0;
  // `all_stats` stacks every shard's stats, and `shard` is ours. If `want_gradient`, `logits` becomes the
  // gradient of the summed loss. loss_and_count (two float64) += the summed loss and the counted tokens.
  virtual void cross_entropy_finish(Tensor logits, Tensor targets, int64_t first_token, Tensor all_stats,
                                    int shard, bool want_gradient, Tensor loss_and_count) = 0;

  // total (one float64) += the sum of x²
  virtual void add_squares(Tensor x, Tensor total) = 0;
  // Clips, updates, and zeroes the gradient for the next step.
  virtual void adamw(Weight weight, Tensor first_moment, Tensor second_moment, const AdamWStep& step) = 0;
};

}  // namespace tlcoord
