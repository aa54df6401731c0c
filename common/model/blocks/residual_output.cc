#include "common/model/blocks/residual_output.h"

namespace tlcoord {

void ResidualOutputSpec::add_parameters(ParameterSpecs& parameters) const {
  projection.add_parameters(parameters);
  if (post_norm) post_norm->add_parameters(parameters);
}

ResidualOutputSpec::Buffers ResidualOutputSpec::buffers(ActivationArena& arena,
                                                        std::string_view projected_name,
                                                        std::string_view stats_name) const {
  if (!post_norm) return {};
  return {.projected = arena.saved_hidden(projected_name, Retention::kCostly, post_norm->size),
          .norm_stats = arena.saved_norm_stats(stats_name, Retention::kCostly),
          .d_projected = arena.gradient("d_projected", arena.shape().hidden_rows(), post_norm->size)};
}

BlockCost ResidualOutputSpec::cost() const {
  // A post-norm's backward pass reads the projection's output.
  const bool is_spared = ends_layer && !post_norm;
  return {.weights = projection.weights(),
          .matmul_work = projection.weights(),
          .adapter_weights = projection.adapter_weights(),
          .replicated_traffic = post_norm ? 5.0 * post_norm->size : 0,
          .forward_all_reduces = 1,
          .spared_matmul_work = is_spared ? projection.weights() : 0,
          .spared_all_reduces = is_spared ? 1.0 : 0};
}

}  // namespace tlcoord
