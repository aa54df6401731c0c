#pragma once

#include "worker/engine/device/cpu/streams.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

// Computes in fp32. The order of every sum follows from the shapes and the width of a vector, so results do
// not depend on the threads.
class CpuDevice : public Device {
 public:
  // Sets the calling thread's OpenMP team, so call the kernels from that thread.
  explicit CpuDevice(int threads);

  void lend_scratch(Tensor /*bytes*/) override {}
  Stream& compute_stream() override { return compute_; }
  Stream& communication_stream() override { return communication_; }

  void upload(const void* host, Tensor to) override;
  void download(Tensor from, void* host) override;
  void copy(Tensor from, Tensor to) override;
  void copy_columns(Tensor from, Range cols, Tensor to, int64_t at) override;
  void download_aside(const std::vector<Download>& downloads) override;
  std::shared_ptr<void> pin(std::span<std::byte> /*host*/) override { return nullptr; }
  std::unique_ptr<Uploader> make_uploader() override;
  std::shared_ptr<std::byte> allocate_on_host(int64_t bytes) override { return take_memory(bytes); }
  void spill(Tensor from, std::byte* host) override { download(from, host); }
  void fetch(const std::byte* host, Tensor to) override { upload(host, to); }
  void clear(Tensor tensor) override;

  void embed(Tensor tokens, Tensor table, int64_t first_token, Tensor positions, int64_t sequence_length,
             Tensor out) override;
  void embed_backward(Tensor tokens, Tensor d_out, int64_t first_token, int64_t sequence_length,
                      Tensor d_table, Tensor d_positions) override;
  void layer_norm(Tensor x, Tensor gain, Tensor bias, float epsilon, Tensor y, Tensor stats) override;
  void layer_norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, Tensor d_bias, Tensor dx,
                           bool accumulate) override;
  void linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) override;
  void linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) override;
  void linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight, Tensor d_bias) override;
  void gelu(Tensor x, Tensor y) override;
  void gelu_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) override;
  void swiglu(Tensor x, Tensor y) override;
  void swiglu_backward(Tensor x, Tensor dy, Tensor dx) override;
  void rotate(Tensor qkv, AttentionShape shape, Tensor angles, Tensor positions, bool backward) override;
  void prepare_attention(const std::vector<AttentionProblem>& /*problems*/) override {}
  void attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) override;
  void attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out, AttentionShape shape,
                          Tensor d_qkv) override;
  void attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) override;
  void pick_tokens(Tensor logits, const Sampling& sampling, Tensor keys, Tensor tokens) override;
  void logit_stats(Logits logits, Tensor stats) override;
  void cross_entropy(Logits logits, Tensor all_stats, bool want_gradient, Tensor loss_and_count) override;
  void add_squares(Tensor x, Tensor total) override;
  void adamw(const AdamWState& state, const AdamWStep& step) override;
  void add(Tensor from, float factor, Tensor to) override;
  void encode(Tensor values, const Encoding& encoding, Tensor packed) override;
  void decode(Tensor packed, const Encoding& encoding, Tensor sums) override;
  void orthonormalize_rows(Tensor matrix) override;

 private:
  DeviceMemory take_memory(int64_t bytes) override;

  InlineStream compute_;
  ThreadStream communication_;
};

}  // namespace tlcoord
