#include "common/model/blocks/linear.h"

#include <cmath>

namespace tlcoord {
namespace {

// The matrix on the layer's sharded side is sharded too. Every TP rank has a copy of the other, and computes
// a part of its gradient. So an adapter needs no collective of its own within a pass.
void add_adapter_parameters(const LinearSpec& layer, const LinearSpec::Adapters& adapters,
                            ParameterSpecs& parameters) {
  const bool is_column = layer.parallelism == LinearSpec::Parallelism::kColumn;
  const auto tp_if = [](bool is_sharded) { return is_sharded ? std::optional(Axis::kTp) : std::nullopt; };
  for (const Range& adapted : adapters.adapted) {
    parameters.push_back({.name = layer.a_name(adapted),
                          .rows = adapters.rank,
                          .cols = layer.input_size,
                          .is_matrix = true,
                          .init = {.uniform_bound = 1 / std::sqrt(layer.input_size)},
                          .cols_sharded_over = tp_if(!is_column),
                          .gradient_summed_over = AxisSet().with(Axis::kTp, is_column),
                          .is_fused = &adapted != &adapters.adapted.front(),
                          .is_adapter = true});
  }
  for (const Range adapted : adapters.adapted) {
    for (int64_t output = adapted.begin; output < adapted.end; ++output) {
      parameters.push_back({.name = layer.b_name(output),
                            .rows = layer.outputs[output].size,
                            .cols = adapters.rank,
                            .is_matrix = true,
                            .rows_sharded_over = tp_if(is_column),
                            .most_shards = layer.outputs[output].most_shards,
                            .gradient_summed_over = AxisSet().with(Axis::kTp, !is_column),
                            .is_fused = output != adapted.begin,
                            .is_adapter = true});
    }
  }
}

}  // namespace

int64_t LinearSpec::size_of_outputs(Range run, int tp) const {
  int64_t size = 0;
  for (int64_t output = run.begin; output < run.end; ++output)
    size += outputs[output].size / distinct_shards(tp, outputs[output].most_shards);
  return size;
}

double LinearSpec::adapter_weights() const {
  if (!adapters) return 0;
  int64_t count = 0;
  for (const Range adapted : adapters->adapted)
    count += adapters->rank * (input_size + size_of_outputs(adapted));
  return static_cast<double>(count);
}

void LinearSpec::add_parameters(ParameterSpecs& parameters) const {
  const auto tp_if = [&](Parallelism wanted) {
    return parallelism == wanted ? std::optional(Axis::kTp) : std::nullopt;
  };
  for (const Output& output : outputs) {
    parameters.push_back({.name = output.name + ".weight",
                          .rows = output.size,
                          .cols = input_size,
                          .is_matrix = true,
                          .init = {.standard_deviation = init_std},
                          .rows_sharded_over = tp_if(Parallelism::kColumn),
                          .cols_sharded_over = tp_if(Parallelism::kRow),
                          .most_shards = output.most_shards,
                          .is_fused = &output != &outputs.front()});
  }
  if (adapters) add_adapter_parameters(*this, *adapters, parameters);
  if (!has_bias) return;
  for (const Output& output : outputs) {
    parameters.push_back({.name = output.name + ".bias",
                          .cols = output.size,
                          .cols_sharded_over = tp_if(Parallelism::kColumn),
                          .most_shards = output.most_shards,
                          .is_fused = &output != &outputs.front()});
  }
}

}  // namespace tlcoord
