#include "common/model/blocks/mlp.h"

#include <fmt/core.h>

namespace tlcoord {

void MlpSpec::add_parameters(ParameterSpecs& parameters) const {
  norm.add_parameters(parameters);
  up.add_parameters(parameters);
  output.add_parameters(parameters);
}

MlpSpec::Buffers MlpSpec::buffers(ActivationArena& arena) const {
  const int64_t own_size = intermediate_size / arena.shape().tp;
  const int64_t up_size = up.output_size() / arena.shape().tp;
  const Buffer d_up = arena.gradient("d_up", up_size);
  return {.normed = arena.saved_hidden("mlp.normed", retention_of_input(up), norm.size),
          .norm_stats = arena.saved_norm_stats("mlp.norm_stats", Retention::kCheap),
          .up = arena.saved("up", Retention::kCostly, up_size),
          .activated = arena.saved("activated", retention_of_input(output.projection), own_size),
          .output = output.buffers(arena, "mlp.projected", "mlp.post_norm_stats"),
          .d_activated = gate ? arena.gradient("d_activated", own_size) : d_up,
          .d_up = d_up,
          .d_normed = arena.gradient("d_normed", arena.shape().hidden_rows(), norm.size)};
}

BlockCost MlpSpec::cost(int64_t /*sequence_length*/) const {
  BlockCost cost{.blocks = 1,
                 .weights = up.weights(),
                 .matmul_work = up.weights(),
                 .adapter_weights = up.adapter_weights(),
                 .replicated_traffic = 6.0 * norm.size,
                 .sharded_traffic = 2.0 * (up.output_size() + intermediate_size),
                 .backward_all_reduces = 1};
  return cost += output.cost();
}

std::optional<std::string> MlpSpec::tp_problem(int tp) const {
  if (intermediate_size % tp == 0) return std::nullopt;
  return fmt::format("tp {} does not divide the model's intermediate size of {}", tp, intermediate_size);
}

}  // namespace tlcoord
