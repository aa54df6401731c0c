#pragma once

#include "common/model/activation_arena.h"
#include "common/model/parameter_spec.h"

namespace tlcoord {

// A linear layer under tensor parallelism, as in Megatron-LM.
struct LinearSpec {
  enum class Parallelism {
    kColumn,  // each TP rank has the whole input, and computes a shard of the output
    kRow,     // each has a shard of the input, and an all-reduce sums their outputs
  };
  struct Output {
    std::string name;
    int64_t size = 0;
    int64_t most_shards = 0;  // as in ParameterSpec
  };

  // LoRA: each of `adapted` adds scale · B·A·x to its outputs.
  struct Adapters {
    int64_t rank = 0;
    double scale = 0;
    std::vector<Range> adapted;  // runs of `outputs` that share one A
  };

  Parallelism parallelism = Parallelism::kColumn;
  int64_t input_size = 0;
  std::vector<Output> outputs;  // several, such as Q, K and V, are fused into one matmul
  bool has_bias = false;
  double init_std = 0;
  std::optional<Adapters>
      adapters{};  // with them the layer's own weights are frozen, even if none is adapted

  // Of the first output, which the others follow in memory.
  std::string weight_name() const { return outputs.front().name + ".weight"; }
  std::string bias_name() const { return outputs.front().name + ".bias"; }
  // The As of a layer follow each other in memory, and so do the Bs of one adapter.
  std::string a_name(Range adapted) const { return outputs[adapted.begin].name + ".lora_A"; }
  std::string b_name(int64_t output) const { return outputs[output].name + ".lora_B"; }

  int64_t output_size() const { return size_of_outputs({0, std::ssize(outputs)}); }
  // Of one rank's shard, if `tp` ranks cut the outputs.
  int64_t size_of_outputs(Range run, int tp = 1) const;
  // Whether any gradient needs the layer's input.
  bool has_trained_weights() const { return !adapters || !adapters->adapted.empty(); }
  double adapter_weights() const;
  double weights() const { return static_cast<double>(input_size * output_size()); }
  void add_parameters(ParameterSpecs& parameters) const;
};

// For the output of a norm or an activation function that only this layer reads.
inline Retention retention_of_input(const LinearSpec& layer) {
  return layer.has_trained_weights() ? Retention::kCheap : Retention::kNever;
}

}  // namespace tlcoord
