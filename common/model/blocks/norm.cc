#include "common/model/blocks/norm.h"

namespace tlcoord {

void NormSpec::add_parameters(ParameterSpecs& parameters) const {
  // Each TP rank has its own heads, and so computes only a part of a per-head norm's gradient.
  const AxisSet summed_over = AxisSet().with(Axis::kTp, is_per_head);
  parameters.push_back({.name = weight_name(),
                        .cols = size,
                        .init = {.mean = 1 - gain_offset},
                        .gradient_summed_over = summed_over,
                        .acts_on_hidden_states = !is_per_head});
  if (has_bias)
    parameters.push_back({.name = bias_name(),
                          .cols = size,
                          .gradient_summed_over = summed_over,
                          .acts_on_hidden_states = !is_per_head});
}

}  // namespace tlcoord
