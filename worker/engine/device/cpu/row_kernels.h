#pragma once

#include <cstdint>

#include "common/model/nonlinearity.h"
#include "worker/engine/device/adamw.h"

// Vector loops over one run of floats, compiled for every SIMD target and chosen at run time.
namespace tlcoord::cpu {

struct NormStats {
  float mean;
  float inverse_deviation;
};

void add(const float* a, const float* b, int64_t n, float* out);  // `out` may be `a`
void add_scaled(const float* x, float factor, int64_t n, float* sums);
void scale(float factor, int64_t n, float* x);
float largest(const float* x, int64_t n);

float dot_product(const float* a, const float* b, int64_t n);
// out = addend + Σ factors[j] × rows[j]. The addend may be null.
void weighted_sum(const float* const* rows, const float* factors, int64_t count, const float* addend,
                  int64_t n, float* out);
// x = exp(x - shift); returns the sum.
float exponentiate(float shift, int64_t n, float* x);

// out += the sum of `rows` runs that lie `stride` apart
void add_rows(const float* x, int64_t rows, int64_t stride, int64_t n, float* out);

// Without a bias, the mean is taken for 0.
NormStats normalize(const float* x, const float* gain, const float* bias, float epsilon, int64_t n, float* y);
void normalize_backward(const float* dy, const float* x, const float* gain, NormStats stats, bool is_centred,
                        bool accumulate, int64_t n, float* dx);
// d_gain += the sum over rows of dy × normalised x
void add_gain_gradient(const float* dy, const float* x, const NormStats* stats, int64_t rows, int64_t stride,
                       int64_t n, float* d_gain);

void gelu(const float* x, int64_t n, float* y);
void gelu_backward(const float* x, int64_t n, float* dy_then_dx);

// x holds n of `up` and then n of `gate`.
void glu(Nonlinearity function, const float* x, int64_t n, float* y);
void glu_backward(Nonlinearity function, const float* x, const float* dy, int64_t n, float* dx);

// Rotates the first 2 × `pairs` elements of each of `heads` runs of `head_dim`.
void rope(const float* cos_sin, int64_t pairs, bool backward, int64_t heads, int64_t head_dim, float* x);

void adamw(const AdamWFactors& factors, float gradient_scale, int64_t n, float* weight, float* gradient,
           float* first, float* second);

}  // namespace tlcoord::cpu
