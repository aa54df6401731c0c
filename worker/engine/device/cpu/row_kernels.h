#pragma once

#include <cstdint>

#include "common/model/nonlinearity.h"
#include "worker/engine/device/adamw.h"
#include "worker/engine/device/cpu/elements.h"

// Vector loops over one run of values, compiled for every SIMD target and chosen at run time.
namespace tlcoord::cpu {

struct NormStats {
  float mean;
  float inverse_deviation;
};

// Some rows of a norm's input.
struct NormRows {
  StridedRows x;
  int64_t rows;
  int64_t width;
  const float* gain;
  bool is_centred;   // LayerNorm; RMSNorm takes the mean for 0
  NormStats* stats;  // the forward pass writes them
};

// Sums that a norm's backward pass adds to. Either may be null.
struct NormGradients {
  float* gain;
  float* bias;
};

void scale(Elements x, float factor, int64_t n, Elements out);  // `out` may be x
void add_scaled(Elements x, float factor, int64_t n, Elements sums);
void multiply(Elements factors, int64_t n, Elements x);
float largest(Elements x, int64_t n);

float dot_product(Elements a, Elements b, int64_t n);
// out = addend + Σ factors[j] × rows[j]. The addend may be null.
void weighted_sum(const Elements* rows, const float* factors, int64_t count, Elements addend, int64_t n,
                  Elements out);
// out = exp(x - shift); returns the sum. `out` may be x.
float exponentiate(Elements x, float shift, int64_t n, float* out);

// out += the sum of `rows` runs that lie `stride` apart
void add_rows(Elements x, int64_t rows, int64_t stride, int64_t n, float* out);

// The bias may be null.
void normalize(const NormRows& norm, const float* bias, float epsilon, StridedRows y);
void normalize_backward(const NormRows& norm, StridedRows dy, bool accumulate, StridedRows dx,
                        NormGradients sums);

void gelu(Elements x, int64_t n, Elements y);
// The optional `sums` += dx, before it is rounded.
void gelu_backward(Elements x, int64_t n, Elements dy_then_dx, float* sums);

// x holds n of `up` and then n of `gate`.
void glu(Nonlinearity function, Elements x, int64_t n, Elements y);
void glu_backward(Nonlinearity function, Elements x, Elements dy, int64_t n, Elements dx);

// Rotates the first 2 × `pairs` elements of each of `heads` runs of `head_dim`.
void rope(const float* cos_sin, int64_t pairs, bool backward, int64_t heads, int64_t head_dim, Elements x);

// The optional `working_copy` gets the new weights too.
void adamw(const AdamWFactors& factors, float gradient_scale, int64_t n, float* weight, float* gradient,
           float* first, float* second, Elements working_copy);

}  // namespace tlcoord::cpu
