#pragma once

#include <cmath>

#include "worker/engine/device/tensor.h"

namespace tlcoord {

// A run of the parameter arenas.
struct AdamWState {
  Tensor weight;
  Tensor gradient;
  Tensor first_moment;
  Tensor second_moment;
  Tensor working_copy;  // the weight in bf16; empty in fp32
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

// A step's settings, as the loop over elements needs them.
struct AdamWFactors {
  explicit AdamWFactors(const AdamWStep& step)
      : decay(static_cast<float>(1 - step.lr * step.weight_decay)),
        one_minus_beta1(static_cast<float>(1 - step.beta1)),
        beta2(static_cast<float>(step.beta2)),
        one_minus_beta2(static_cast<float>(1 - step.beta2)),
        inverse_root_correction2(static_cast<float>(1 / std::sqrt(1 - std::pow(step.beta2, step.step)))),
        eps(static_cast<float>(step.eps)),
        step_size(static_cast<float>(step.lr / (1 - std::pow(step.beta1, step.step)))) {}

  float decay;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float inverse_root_correction2;
  float eps;
  float step_size;
};

}  // namespace tlcoord
