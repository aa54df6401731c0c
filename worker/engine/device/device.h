#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/base/attention_tiling.h"
#include "common/base/encoding.h"
#include "common/base/units.h"
#include "worker/engine/device/adamw.h"
#include "worker/engine/device/host_copies.h"
#include "worker/engine/device/sampling.h"
#include "worker/engine/device/stream.h"
#include "worker/engine/device/tensor.h"

namespace tlcoord {

using DeviceMemory = std::shared_ptr<std::byte>;

// A target that adds nothing to the loss or the gradients.
inline constexpr int32_t kIgnoredTarget = -1;

// A parameter, in the working precision, and the fp32 sum of its gradients so far.
struct Weight {
  Tensor value;
  Tensor gradient;
};

struct AttentionShape {
  int64_t sequence_length = 0;
  int64_t heads = 0;
  float scale = 1;
  int64_t group = 1;   // neighbouring query heads that share their keys and values
  int64_t window = 0;  // the tokens that a query sees, with its own; 0: all earlier ones

  int64_t kv_heads() const { return heads / group; }
  int64_t first_seen_by(int64_t query) const {
    return window > 0 ? std::max<int64_t>(0, query - window + 1) : 0;
  }
};

// One layer's keys and values of the sequences under way, in an order of the device's own.
struct KvCache {
  Tensor entries;  // a row for each place; every sequence has the same multiple of 16. fp32 on a CPU
  int64_t sequences = 0;
  Tensor sequence_of;  // for each token of this pass
  Tensor position_of;
};

// A rank's logits for some tokens.
struct Logits {
  Tensor values;     // [tokens, columns]; columns past the vocabulary's are padding
  Range vocabulary;  // the tokens that the first columns stand for
  Tensor targets;
};

// Memory, streams and the engine's kernels. Kernels run in order on the compute stream, and give the same
// bits for the same input. "+=" marks an output that is added to. An empty Tensor leaves a term out.
// Activations and weights are all fp32 or all bf16. Statistics and weights' gradients are fp32, as is the
// arithmetic within a kernel.
class Device {
 public:
  virtual ~Device() = default;

  // Zeroed, and aligned to 256 bytes.
  DeviceMemory allocate(int64_t bytes) {
    if (bytes > limit_ - allocated_) {
      throw InputError("a rank needs {} or more, but resources.max_memory_per_device is {}; raise it",
                       format_size(allocated_ + bytes), format_size(limit_));
    }
    allocated_ += bytes;
    return bytes > 0 ? take_memory(bytes) : nullptr;
  }
  // Both count from here on. Arenas last as long as their rank, so nothing is given back.
  void limit_memory(int64_t bytes) {
    limit_ = bytes;
    allocated_ = 0;
  }
  int64_t allocated_bytes() const { return allocated_; }
  // Memory for what kernels keep to themselves, which the plan counts. It must outlast their calls.
  virtual void lend_scratch(Tensor bytes) = 0;
  virtual Stream& compute_stream() = 0;
  virtual Stream& communication_stream() = 0;

  virtual void upload(const void* host, Tensor to) = 0;  // `host` is free again on return
  virtual void download(Tensor from, void* host) = 0;    // waits for the compute stream
  virtual void copy(Tensor from, Tensor to) = 0;         // also from fp32 to bf16
  // to[:, at:] = from[:, cols]
  virtual void copy_columns(Tensor from, Range cols, Tensor to, int64_t at) = 0;
  // For any thread, while the streams go on. It starts all copies and then waits once. All work that writes
  // their sources must be known to be done. On a GPU only pinned targets are reached at the link's speed.
  virtual void download_aside(const std::vector<Download>& downloads) = 0;
  // Pins host memory for as long as the result lives. For any thread. Throws an Error if the driver refuses.
  virtual std::shared_ptr<void> pin(std::span<std::byte> host) = 0;
  virtual std::unique_ptr<Uploader> make_uploader() = 0;
  // Zeroed, pinned host memory, and copies to and from it that wait for nothing.
  virtual std::shared_ptr<std::byte> allocate_on_host(int64_t bytes) = 0;
  virtual void spill(Tensor from, std::byte* host) = 0;
  virtual void fetch(const std::byte* host, Tensor to) = 0;
  virtual void clear(Tensor tensor) = 0;

  // out[t] = table[tokens[t] - first_token] + positions[t % sequence_length]. A token outside the table adds
  // nothing.
  virtual void embed(Tensor tokens, Tensor table, int64_t first_token, Tensor positions,
                     int64_t sequence_length, Tensor out) = 0;
  // d_table +=, d_positions +=
  virtual void embed_backward(Tensor tokens, Tensor d_out, int64_t first_token, int64_t sequence_length,
                              Tensor d_table, Tensor d_positions) = 0;

  // stats[t] = (mean, 1 / deviation). Without a bias it is RMSNorm, which takes the mean for 0.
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
  // d_bias += the sum of dx's rows
  virtual void gelu_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) = 0;

  // A row of x holds `up` and then `gate`, and y = up × silu(gate).
  virtual void swiglu(Tensor x, Tensor y) = 0;
  virtual void swiglu_backward(Tensor x, Tensor dy, Tensor dx) = 0;

  // Turns element i of each query and key with element i + half a head, by its position's row of `angles`
  // (fp32: cosines, then sines). The position is t % sequence_length unless given. Backward, it turns back.
  virtual void rotate(Tensor qkv, AttentionShape shape, Tensor angles, Tensor positions, bool backward) = 0;

  // Compiles the fused kernels for these problems, after `lend_scratch`. All later attention in bf16
  // must be one of them, since nothing is compiled later. Without this call a GPU's attention is chunked.
  virtual void prepare_attention(const std::vector<AttentionProblem>& problems) = 0;
  // Causal. A row of qkv holds every head's query, then the keys, then the values.
  virtual void attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) = 0;
  virtual void attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                  AttentionShape shape, Tensor d_qkv) = 0;

  // Adds all tokens' keys and values to the cache. Each query then attends to its sequence's there.
  virtual void attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) = 0;

  // `logits` stacks each shard's rows. `keys` has a uint64 for each row, which alone decides its draw.
  virtual void pick_tokens(Tensor logits, const Sampling& sampling, Tensor keys, Tensor tokens) = 0;

  // stats[t] = (largest logit, sum of exp(logit - largest), the target's logit or 0)
  virtual void logit_stats(Logits logits, Tensor stats) = 0;
  // Where ranks split the vocabulary, `all_stats` stacks the logit_stats of each. If `want_gradient`, the
  // logits become the gradient of the summed loss, and their padding zero; else they are lost. loss_and_count
  // (two float64) += the summed loss and the counted tokens.
  virtual void cross_entropy(Logits logits, Tensor all_stats, bool want_gradient, Tensor loss_and_count) = 0;

  // total (one float64) += the sum of x²
  virtual void add_squares(Tensor x, Tensor total) = 0;
  // Clips, updates, and zeroes the gradient for the next step.
  virtual void adamw(const AdamWState& state, const AdamWStep& step) = 0;

  // For compressed sums, in fp32. `to` += factor × `from`, which may be the same.
  virtual void add(Tensor from, float factor, Tensor to) = 0;
  // Leaves in `values` what `packed` loses of them. A value that is not finite decodes as one.
  virtual void encode(Tensor values, const Encoding& encoding, Tensor packed) = 0;
  virtual void decode(Tensor packed, const Encoding& encoding, Tensor sums) = 0;  // +=
  // Gram and Schmidt's. A row that depends on those before it is replaced, so there must be no more than
  // columns.
  virtual void orthonormalize_rows(Tensor matrix) = 0;

 private:
  virtual DeviceMemory take_memory(int64_t bytes) = 0;

  int64_t limit_ = INT64_MAX;
  int64_t allocated_ = 0;
};

}  // namespace tlcoord
