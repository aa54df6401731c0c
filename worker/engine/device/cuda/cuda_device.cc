#include "worker/engine/device/cuda/cuda_device.h"

#include <cstring>

#include "common/base/units.h"
#include "worker/engine/device/cuda/check.h"
#include "worker/engine/device/cuda/chunked_attention.h"
#include "worker/engine/device/cuda/kernels/kernels.h"

namespace tlcoord::cuda {

CudaDevice::CudaDevice(std::function<void(const std::string&)> notify)
    : notify_(std::move(notify)), matmul_(compute_.handle(), *this) {
  check(cudaGetDevice(&gpu_), "name its GPU");
}

DeviceMemory CudaDevice::take_memory(int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "count its memory");
    throw Error(
        "the GPU has {} free of {}, and {} more are needed; if another program shares it, set "
        "resources.max_memory_per_device",
        format_size(free), format_size(total), format_size(bytes));
  }
  check(status, "allocate memory");
  DeviceMemory owner(static_cast<std::byte*>(memory), cudaFree);
  check(cudaMemsetAsync(memory, 0, bytes, compute_.handle()), "clear memory");
  return owner;
}

void CudaDevice::download_aside(const std::vector<Download>& downloads) {
  const std::lock_guard lock(aside_mutex_);
  check(cudaSetDevice(gpu_), "select the GPU");
  for (const auto& [from, to] : downloads) {
    const std::byte* source = from.data;
    for (const std::span<std::byte> piece :
         pinned_pieces(std::span(static_cast<std::byte*>(to), from.bytes()))) {
      check(cudaMemcpyAsync(piece.data(), source, piece.size(), cudaMemcpyDeviceToHost, aside_.handle()),
            "download");
      source += piece.size();
    }
  }
  aside_.synchronize();
}

std::shared_ptr<void> CudaDevice::pin(std::span<std::byte> host) {
  check(cudaSetDevice(gpu_), "select the GPU");
  const auto pins = std::make_shared<std::vector<std::shared_ptr<void>>>();
  for (const std::span<std::byte> piece : pinned_pieces(host)) {
    check(cudaHostRegister(piece.data(), piece.size(), cudaHostRegisterDefault), "pin host memory");
    pins->emplace_back(piece.data(), cudaHostUnregister);
  }
  return pins;
}

std::unique_ptr<Uploader> CudaDevice::make_uploader() { return std::make_unique<CudaUploader>(alarm_, gpu_); }

std::shared_ptr<std::byte> CudaDevice::allocate_on_host(int64_t bytes) {
  std::shared_ptr<std::byte> memory = allocate_pinned(bytes);
  std::memset(memory.get(), 0, bytes);
  return memory;
}

void CudaDevice::spill(Tensor from, std::byte* host) {
  check(cudaMemcpyAsync(host, from.data, from.bytes(), cudaMemcpyDeviceToHost, queue_.stream), "download");
}

void CudaDevice::fetch(const std::byte* host, Tensor to) {
  check(cudaMemcpyAsync(to.data, host, to.bytes(), cudaMemcpyHostToDevice, queue_.stream), "upload");
}

void CudaDevice::clear(Tensor tensor) {
  check(cudaMemsetAsync(tensor.data, 0, tensor.bytes(), queue_.stream), "clear memory");
}

void CudaDevice::copy(Tensor from, Tensor to) {
  TL_ASSERT(from.elements() == to.elements());
  if (from.dtype != to.dtype) return copy_rows(queue_, from, to, from.cols);
  check(cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDeviceToDevice, queue_.stream), "copy");
}

void CudaDevice::copy_columns(Tensor from, Range cols, Tensor to, int64_t at) {
  cuda::copy_columns(queue_, from, cols, to, at);
}

void CudaDevice::embed(Tensor tokens, Tensor table, int64_t first_token, Tensor positions,
                       int64_t sequence_length, Tensor out) {
  cuda::embed(queue_, tokens, table, first_token, positions, sequence_length, out);
}

void CudaDevice::embed_backward(Tensor tokens, Tensor d_out, int64_t first_token, int64_t sequence_length,
                                Tensor d_table, Tensor d_positions) {
  add_by_token(queue_, tokens, d_out, first_token, d_table);
  if (!d_positions) return;
  const int64_t sequences = d_out.rows / sequence_length;
  const Tensor by_sequence = d_out.reshaped(sequences, sequence_length * d_out.cols);
  add_rows(queue_, by_sequence, d_positions.flat({0, by_sequence.cols}));
}

void CudaDevice::layer_norm(Tensor x, Tensor gain, Tensor bias, float epsilon, Tensor y, Tensor stats) {
  cuda::layer_norm(queue_, x, gain, bias, epsilon, y, stats);
}

void CudaDevice::layer_norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, Tensor d_bias, Tensor dx,
                                     bool accumulate) {
  cuda::layer_norm_backward(queue_, dy, x, stats, gain, d_bias, dx, accumulate);
}

void CudaDevice::linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) {
  matmul_({.a = x, .b = Matrix(weight).transposed(), .out = y, .addend = residual, .bias = bias});
}

void CudaDevice::linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) {
  matmul_({.a = dy, .b = weight, .out = dx});
}

void CudaDevice::linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight, Tensor d_bias) {
  if (d_bias) add_rows(queue_, dy, d_bias);
  matmul_({.a = Matrix(dy).transposed(), .b = x, .out = d_weight, .addend = d_weight});
}

void CudaDevice::gelu(Tensor x, Tensor y) { cuda::gelu(queue_, x, y); }

void CudaDevice::gelu_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) {
  cuda::gelu_backward(queue_, x, dy_then_dx, d_bias);
}

void CudaDevice::swiglu(Tensor x, Tensor y) { cuda::swiglu(queue_, x, y); }

void CudaDevice::swiglu_backward(Tensor x, Tensor dy, Tensor dx) { cuda::swiglu_backward(queue_, x, dy, dx); }

void CudaDevice::rotate(Tensor qkv, AttentionShape shape, Tensor angles, Tensor positions, bool backward) {
  cuda::rotate(queue_, qkv, shape, angles, positions, backward);
}

void CudaDevice::prepare_attention(const std::vector<AttentionProblem>& problems) {
  try {
    fused_attention_.prepare(problems, queue_.scratch.bytes());
  } catch (const CudnnRefusal& refusal) {
    notify_(
        fmt::format("warning: the job uses chunked attention, which is several times slower, since {}; try a "
                    "later cuDNN, or train.deterministic: false",
                    refusal.what()));
  }
}

void CudaDevice::attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) {
  attend({shape, qkv, out, log_sum_exp});
}

void CudaDevice::attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                    AttentionShape shape, Tensor d_qkv) {
  attend({shape, qkv, out, log_sum_exp, d_out, d_qkv});
}

void CudaDevice::attend(const AttentionTensors& tensors) {
  if (fused_attention_.is_prepared() && tensors.qkv.dtype == DType::kBFloat16) {
    fused_attention_.run(queue_, tensors);
  } else {
    run_chunked_attention(queue_, matmul_, tensors);
  }
}

void CudaDevice::attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) {
  cuda::attend_to_cache(queue_, qkv, shape, cache, out);
}

void CudaDevice::pick_tokens(Tensor logits, const Sampling& sampling, Tensor keys, Tensor tokens) {
  cuda::pick_tokens(queue_, logits, sampling, keys, tokens);
}

void CudaDevice::logit_stats(Logits logits, Tensor stats) { cuda::logit_stats(queue_, logits, stats); }

void CudaDevice::cross_entropy(Logits logits, Tensor all_stats, bool want_gradient, Tensor loss_and_count) {
  cuda::cross_entropy(queue_, logits, all_stats, want_gradient, loss_and_count);
}

void CudaDevice::add_squares(Tensor x, Tensor total) { cuda::add_squares(queue_, x, total); }

void CudaDevice::adamw(const AdamWState& state, const AdamWStep& step) { cuda::adamw(queue_, state, step); }

void CudaDevice::add(Tensor from, float factor, Tensor to) { cuda::add(queue_, from, factor, to); }

void CudaDevice::encode(Tensor values, const Encoding& encoding, Tensor packed) {
  cuda::encode(queue_, values, encoding, packed);
}

void CudaDevice::decode(Tensor packed, const Encoding& encoding, Tensor sums) {
  cuda::decode(queue_, packed, encoding, sums);
}

void CudaDevice::orthonormalize_rows(Tensor matrix) { cuda::orthonormalize_rows(queue_, matrix); }

}  // namespace tlcoord::cuda
