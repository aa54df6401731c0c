#pragma once

#include <functional>
#include <optional>
#include <string>

#include "worker/engine/device/cuda/cuda_stream.h"
#include "worker/engine/device/cuda/fused_attention.h"
#include "worker/engine/device/cuda/matmul.h"
#include "worker/engine/device/cuda/staging.h"

namespace tlcoord::cuda {

// The calling thread's current GPU. Only `download` waits for it.
class CudaDevice final : public Device {
 public:
  explicit CudaDevice(std::function<void(const std::string&)> notify);

  Alarm& alarm() { return alarm_; }

  void lend_scratch(Tensor bytes) override { queue_.scratch = bytes; }
  Stream& compute_stream() override { return compute_; }
  Stream& communication_stream() override { return communication_; }

  void upload(const void* host, Tensor to) override { staging_.upload(host, to); }
  void download(Tensor from, void* host) override { staging_.download(from, host); }
  void copy(Tensor from, Tensor to) override;
  void copy_columns(Tensor from, Range cols, Tensor to, int64_t at) override;
  void download_aside(const std::vector<Download>& downloads) override;
  std::shared_ptr<void> pin(std::span<std::byte> host) override;
  std::unique_ptr<Uploader> make_uploader() override;
  std::shared_ptr<std::byte> allocate_on_host(int64_t bytes) override;
  void spill(Tensor from, std::byte* host) override;
  void fetch(const std::byte* host, Tensor to) override;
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
  void prepare_attention(const std::vector<AttentionProblem>& problems) override;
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
  void attend(const AttentionTensors& tensors);

  std::function<void(const std::string&)> notify_;
  Alarm alarm_;
  CudaStream compute_{alarm_, false};
  CudaStream communication_{alarm_, true};
  Queue queue_{compute_.handle()};
  Staging staging_{compute_};
  int gpu_ = 0;
  std::mutex aside_mutex_;
  CudaStream aside_{alarm_, false};
  Matmul matmul_;
  FusedAttention fused_attention_;
};

}  // namespace tlcoord::cuda
