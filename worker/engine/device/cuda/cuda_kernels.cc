#include "worker/engine/device/cuda/cuda_kernels.h"

#include "worker/engine/device/cuda/chunked_attention.h"
#include "worker/engine/device/cuda/kernels/kernels.h"
#include "worker/engine/device/cuda/packed_attention.h"

namespace tlcoord::cuda {
namespace {

Matrix matrix_of(const MatrixView& view) {
  const Tensor& whole = view.whole;
  const Matrix columns({whole.flat(view.cols).data, whole.dtype, whole.rows, view.cols.size()}, whole.cols,
                       0);
  return view.is_transposed ? columns.transposed() : columns;
}

// Calls use(rows, those rows in fp32) on bands of a frozen matrix of 16 bits, since cuBLAS needs one type for
// both factors of a matmul.
template <typename Use>
void for_each_widened_band(Queue queue, const Tensor& weight, Use use) {
  constexpr int64_t kRowsForAlignment = 8;
  int64_t at_once = queue.scratch.bytes() / (weight.cols * kFloatBytes);
  if (at_once > kRowsForAlignment) at_once -= at_once % kRowsForAlignment;
  TL_ASSERT(at_once > 0);
  for (int64_t index = 0; index < ceil_div(weight.rows, at_once); ++index) {
    const Range rows = chunk(weight.rows, at_once, index);
    const Tensor wide{queue.scratch.data, DType::kFloat32, rows.size(), weight.cols};
    widen_weights(queue, weight.row_range(rows), wide);
    use(rows, wide);
  }
}

}  // namespace

void CudaModelKernels::embed(Tensor ids, Tensor table, int64_t first_id, Tensor out, bool accumulate) {
  cuda::embed(queue_, ids, table, first_id, out, accumulate);
}

void CudaModelKernels::embed_backward(Tensor ids, Tensor d_out, int64_t first_id, int32_t padding_id,
                                      Tensor d_table) {
  cuda::embed_backward(queue_, ids, d_out, first_id, padding_id, d_table);
}

void CudaModelKernels::norm(Tensor x, Tensor gain, float gain_offset, Tensor bias, float epsilon, Tensor y,
                            Tensor stats) {
  cuda::norm(queue_, x, gain, gain_offset, bias, epsilon, y, stats);
}

void CudaModelKernels::norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, float gain_offset,
                                     Weight bias, Tensor dx, bool accumulate) {
  cuda::norm_backward(queue_, dy, x, stats, gain, gain_offset, bias, dx, accumulate);
}

void CudaModelKernels::linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) {
  if (weight.dtype == x.dtype)
    return matmul_({.a = x, .b = Matrix(weight).transposed(), .out = y, .addend = residual, .bias = bias});
  for_each_widened_band(queue_, weight, [&](Range rows, Tensor wide) {
    matmul_({.a = x,
             .b = Matrix(wide).transposed(),
             .out = matrix_of({y, rows}),
             .addend = residual ? matrix_of({residual, rows}).first : Tensor(),
             .bias = bias ? bias.flat(rows) : Tensor()});
  });
}

void CudaModelKernels::linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) {
  if (weight.dtype == dy.dtype) return matmul_({.a = dy, .b = weight, .out = dx});
  for_each_widened_band(queue_, weight, [&](Range rows, Tensor wide) {
    matmul({dy, rows}, wide, dx, rows.begin > 0);
  });
}

void CudaModelKernels::linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight) {
  matmul_({.a = Matrix(dy).transposed(), .b = x, .out = d_weight, .addend = d_weight});
}

void CudaModelKernels::matmul(MatrixView a, MatrixView b, MatrixView out, bool accumulate) {
  const Matrix result = matrix_of(out);
  matmul_(
      {.a = matrix_of(a), .b = matrix_of(b), .out = result, .addend = accumulate ? result.first : Tensor()});
}

void CudaModelKernels::add_rows(Tensor x, Tensor sums) { cuda::add_rows(queue_, x, sums); }

void CudaModelKernels::gelu(Tensor x, Tensor y) { cuda::gelu(queue_, x, y); }

void CudaModelKernels::gelu_backward(Tensor x, Tensor dy_then_dx) {
  cuda::gelu_backward(queue_, x, dy_then_dx, {});
}

void CudaModelKernels::gelu_and_bias_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) {
  cuda::gelu_backward(queue_, x, dy_then_dx, d_bias);
}

void CudaModelKernels::glu(Nonlinearity function, Tensor x, Tensor y) { cuda::glu(queue_, function, x, y); }

void CudaModelKernels::glu_backward(Nonlinearity function, Tensor x, Tensor dy, Tensor dx) {
  cuda::glu_backward(queue_, function, x, dy, dx);
}

void CudaModelKernels::add(Tensor from, float factor, Tensor to) { cuda::add(queue_, from, factor, to); }

void CudaModelKernels::scale(float factor, Tensor x) { cuda::scale(queue_, factor, x); }

void CudaModelKernels::multiply(Tensor factors, Tensor x) { cuda::multiply(queue_, factors, x); }

void CudaModelKernels::soft_cap(float cap, Tensor x, Tensor slopes) {
  cuda::soft_cap(queue_, cap, x, slopes);
}

void CudaModelKernels::rope(Tensor qkv, AttentionShape shape, Tensor cos_sin, Tensor positions,
                            bool backward) {
  cuda::rope(queue_, qkv, shape, cos_sin, positions, backward);
}

void CudaModelKernels::gather_heads(Tensor from, Tensor sources, int64_t tokens, Tensor to) {
  cuda::gather_heads(queue_, from, sources, tokens, to);
}

void CudaModelKernels::prepare_attention(const std::vector<AttentionProblem>& problems) {
  try {
    fused_attention_.prepare(problems, queue_.scratch.bytes());
  } catch (const CudnnRefusal& refusal) {
    notify_(
        fmt::format("warning: the job uses chunked attention, which is several times slower, since {}; try a "
                    "later cuDNN, or train.deterministic: false",
                    refusal.what()));
  }
}

void CudaModelKernels::attention(Tensor qkv, AttentionShape shape, Tensor out, Tensor log_sum_exp) {
  attend({shape, qkv, out, log_sum_exp});
}

void CudaModelKernels::attention_backward(Tensor qkv, Tensor out, Tensor log_sum_exp, Tensor d_out,
                                          AttentionShape shape, Tensor d_qkv) {
  attend({shape, qkv, out, log_sum_exp, d_out, d_qkv});
}

void CudaModelKernels::attend(const AttentionTensors& tensors) {
  if (!tensors.shape.packed_lengths.empty()) {
    run_packed_attention(queue_, tensors, [this](const AttentionTensors& group) { attend(group); });
  } else if (fused_attention_.is_prepared() && tensors.qkv.dtype == DType::kBFloat16) {
    fused_attention_.run(queue_, tensors);
  } else {
    run_chunked_attention(queue_, matmul_, tensors);
  }
}

void CudaModelKernels::attend_to_cache(Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out) {
  cuda::attend_to_cache(queue_, qkv, shape, cache, out);
}

void CudaModelKernels::logit_stats(Logits logits, Tensor stats) { cuda::logit_stats(queue_, logits, stats); }

void CudaModelKernels::cross_entropy(Logits logits, Tensor all_stats, bool want_gradient,
                                     Tensor loss_and_count) {
  cuda::cross_entropy(queue_, logits, all_stats, want_gradient, loss_and_count);
}

void CudaModelKernels::sample_tokens(Tensor logits, const Sampling& sampling, Tensor seeds, Tensor tokens) {
  cuda::sample_tokens(queue_, logits, sampling, seeds, tokens);
}

void CudaOptimizerKernels::add_squares(Tensor x, Tensor total) { cuda::add_squares(queue_, x, total); }

void CudaOptimizerKernels::adamw(const AdamWState& state, const AdamWStep& step) {
  cuda::adamw(queue_, state, step);
}

void CudaCodecKernels::encode(Tensor values, const Encoding& encoding, Tensor packed) {
  cuda::encode(queue_, values, encoding, packed);
}

void CudaCodecKernels::decode(Tensor packed, const Encoding& encoding, Tensor sums) {
  cuda::decode(queue_, packed, encoding, sums);
}

void CudaCodecKernels::orthonormalize_rows(Tensor matrix) { cuda::orthonormalize_rows(queue_, matrix); }

}  // namespace tlcoord::cuda
