#pragma once

#include "worker/engine/device/cuda/queue.h"
#include "worker/engine/device/device.h"

// Our own kernels. Each computes what the method of the same name in one of the Device's sets of kernels
// does. None uses atomics, and their grids depend on shapes alone, so every sum has one order.
namespace tlcoord::cuda {

// From fp32 to `to`'s type, into rows that lie `row_stride` apart. `to` gives only the first one's address.
void copy_rows(Queue queue, Tensor from, Tensor to, int64_t row_stride);
// The other way: sums (fp32) += rows that lie `row_stride` apart. `from` gives only the first one's address.
void add_strided_rows(Queue queue, Tensor from, int64_t row_stride, Tensor sums);
// From bf16 or fp16 to fp32.
void widen_weights(Queue queue, Tensor from, Tensor to);
void copy_columns(Queue queue, Tensor from, Range cols, Tensor to, int64_t at);
// sums (fp32) += the sum of x's rows
void add_rows(Queue queue, Tensor x, Tensor sums);

void embed(Queue queue, Tensor ids, Tensor table, int64_t first_id, Tensor out, bool accumulate);
void embed_backward(Queue queue, Tensor ids, Tensor d_out, int64_t first_id, int32_t padding_id,
                    Tensor d_table);

void norm(Queue queue, Tensor x, Tensor gain, float gain_offset, Tensor bias, float epsilon, Tensor y,
          Tensor stats);
void norm_backward(Queue queue, Tensor dy, Tensor x, Tensor stats, Weight gain, float gain_offset,
                   Weight bias, Tensor dx, bool accumulate);

void gelu(Queue queue, Tensor x, Tensor y);
// d_bias is optional.
void gelu_backward(Queue queue, Tensor x, Tensor dy_then_dx, Tensor d_bias);
void glu(Queue queue, Nonlinearity function, Tensor x, Tensor y);
void glu_backward(Queue queue, Nonlinearity function, Tensor x, Tensor dy, Tensor dx);

void add(Queue queue, Tensor from, float factor, Tensor to);
void scale(Queue queue, float factor, Tensor x);
void multiply(Queue queue, Tensor factors, Tensor x);
void soft_cap(Queue queue, float cap, Tensor x, Tensor slopes);

void rope(Queue queue, Tensor qkv, AttentionShape shape, Tensor cos_sin, Tensor positions, bool backward);
void gather_heads(Queue queue, Tensor from, Tensor sources, int64_t tokens, Tensor to);
void attend_to_cache(Queue queue, Tensor qkv, AttentionShape shape, const KvCache& cache, Tensor out);
void sample_tokens(Queue queue, Tensor logits, const Sampling& sampling, Tensor seeds, Tensor tokens);

// Some of a micro-batch's packed sequences. It travels as a kernel's argument, so it needs no upload.
struct SequenceGroup {
  int64_t padded_length = 0;
  int64_t count = 0;
  int32_t first_rows[kMostRegroupedSequences] = {};
  int32_t lengths[kMostRegroupedSequences] = {};
};
// A sequence has `planes` runs of rows, and each run has a row for each token. Padding is zeros.
void pad_sequences(Queue queue, const SequenceGroup& group, int64_t planes, Tensor packed, Tensor padded);
void pack_sequences(Queue queue, const SequenceGroup& group, int64_t planes, Tensor padded, Tensor packed);

// Attention's scores for `queries` of several sequences: a row for each query, and a column for each key up
// to the last query's.
struct Scores {
  Tensor values;   // fp32
  Tensor weights;  // in the working precision
  Range queries;
  int64_t window;              // 0: none
  float* log_sum_exp;          // of the first sequence
  int64_t log_sum_exp_stride;  // to the next
};

// Writes the causal weights and log_sum_exp.
void softmax(Queue queue, const Scores& scores);
// Writes the weights, from log_sum_exp.
void softmax_again(Queue queue, const Scores& scores);
// Writes the scores' gradient over the weights.
void softmax_backward(Queue queue, const Scores& scores, Tensor d_weights);

void route(Queue queue, const Routes& routes, Tensor counts);
void count_choices(Queue queue, Tensor choices, Tensor sequence_starts, Tensor counts);
void route_backward(Queue queue, const Routes& routes, Tensor weight_gradients, const AuxLoss& aux,
                    Tensor d_logits);
void dispatch_rows(Queue queue, Tensor x, Tensor places, Tensor weights, Tensor routed);
void combine_rows(Queue queue, Tensor routed, Tensor places, Tensor weights, Tensor residual, Tensor y);
void dot_rows(Queue queue, Tensor a, Tensor b, Tensor dots);
// grouped_linear without tensor cores, for groups so small that reading their weights takes all the time.
// They may have gaps.
void thin_grouped_linear(Queue queue, Tensor x, Tensor weights, ExpertGroups groups, Tensor y);

void logit_stats(Queue queue, Logits logits, Tensor stats);
void cross_entropy(Queue queue, Logits logits, Tensor all_stats, bool want_gradient, Tensor loss_and_count);

void add_squares(Queue queue, Tensor x, Tensor total);
void adamw(Queue queue, const AdamWState& state, const AdamWStep& step);

void encode(Queue queue, Tensor values, const Encoding& encoding, Tensor packed);
void decode(Queue queue, Tensor packed, const Encoding& encoding, Tensor sums);
void orthonormalize_rows(Queue queue, Tensor matrix);

}  // namespace tlcoord::cuda
