#pragma once

#include <array>
#include <optional>
#include <string>

#include "common/model/activation_arena.h"
#include "common/model/block_cost.h"
#include "common/model/blocks/norm.h"
#include "common/model/parameter_spec.h"

namespace tlcoord {

// A pre-norm mixture of experts (MoE), in place of a layer's MLP. A router chooses some experts for each
// token, and the output is the weighted sum of theirs. Each expert is a SwiGLU MLP, which TP cuts as it does
// a dense one.
//
// A *routed row* is one token's hidden state on its way to one of its experts. A pass has exactly
// tokens × experts_per_token of them, however they are routed. Under expert parallelism a rank may receive
// far more than it sends, so it works through them in *turns* of a fixed capacity.
struct MoeSpec {
  // The rows of one turn, on the rank that has their experts. Sizes are this TP rank's.
  struct TurnBuffers {
    Buffer x;                 // [capacity, hidden]
    Buffer dy;                // [capacity, hidden]
    Buffer result;            // [capacity, hidden]: y in the forward pass, and dx in the backward pass
    Buffer weight_gradients;  // [capacity, 1]; see ExpertKernels::route_backward
  };

  struct Buffers {
    Buffer normed;         // [tokens, hidden]
    Buffer norm_stats;     // [tokens, 2]
    Buffer probabilities;  // [tokens, experts]
    // All three are [tokens, experts_per_token].
    Buffer choices;
    Buffer weights;
    Buffer places;
    Buffer counts;  // [ep, experts]

    // This rank's own routed rows, sorted by expert. Results take the place of `routed_x`.
    Buffer routed_x;
    Buffer routed_dy;
    Buffer routed_weight_gradients;

    // Under expert parallelism, one turn's rows are in transit while another's are computed. Without it there
    // is one turn, which uses the three buffers above.
    std::array<TurnBuffers, 2> turns;
    // The first turns save `up`. Later ones use the temporary, and the backward pass recomputes it.
    Buffer saved_up;     // [saved turns × capacity, 2 × intermediate]
    Buffer up;           // [capacity, 2 × intermediate]
    Buffer activated;    // [capacity, intermediate]
    Buffer d_activated;  // [capacity, intermediate]
    Buffer d_up;         // [capacity, 2 × intermediate]

    Buffer sequence_counts;  // [sequences, experts]
    Buffer d_logits;         // [tokens, experts]
    Buffer d_normed;         // [tokens, hidden]
  };

  std::string prefix;    // "layers.N."
  int sparse_index = 0;  // how many of the model's layers before it are sparse
  int experts = 0;
  int experts_per_token = 0;
  int64_t intermediate_size = 0;  // of one expert
  bool renormalizes = false;      // the weights of a token's chosen experts sum to 1
  double init_std = 0;
  NormSpec norm;

  std::string router_name() const { return prefix + "router.weight"; }
  // `matrix` is up, gate or down. A rank's ups and gates follow each other in memory, and so do its downs.
  std::string weight_name(int expert, const char* matrix) const;
  // The multiply-adds of one routed row, before TP divides them.
  double expert_weights() const { return static_cast<double>(3 * intermediate_size * norm.size); }

  void add_parameters(ParameterSpecs& parameters) const;
  Buffers buffers(ActivationArena& arena) const;
  BlockCost cost(int64_t sequence_length) const;
  std::optional<std::string> tp_problem(int tp) const;
};

}  // namespace tlcoord
