#pragma once

#include <functional>
#include <span>

#include "worker/engine/device/tensor.h"

namespace tlcoord {

// Where a pass's tokens go. There are E experts, and a token uses k.
struct Routes {
  Tensor probabilities;  // fp32 [tokens, E]
  Tensor choices;        // int32 [tokens, k] experts, the likeliest first
  Tensor weights;        // fp32 [tokens, k] of their outputs
  Tensor places;  // int32 [tokens, k] each choice's row among the routed rows, which are sorted by expert
  bool renormalizes = false;  // a token's weights sum to 1; otherwise they are the probabilities
};

// The router's auxiliary loss. That of a sequence of n tokens is E × Σ over experts of (count / n) × (the
// mean probability).
struct AuxLoss {
  Tensor sequence_starts;  // int32 [sequences + 1, 1] rows of this pass. Rows from the last on are padding
  Tensor counts;     // fp32 [sequences, E] over each whole sequence, which may have tokens on other ranks
  float factor = 0;  // of its gradient
  Tensor total;      // one float64, to which these rows' part of the sequences' losses is added
};

// The routed rows of one expert.
struct ExpertRows {
  int64_t expert = 0;  // its index in a stack of weights
  Range rows;
};
using ExpertGroups = std::span<const ExpertRows>;  // on the host, in order, without gaps or empty ones

// Some whole groups of a turn.
struct ExpertBatch {
  Range rows;           // among the turn's
  ExpertGroups groups;  // with rows that count from there
  Range scratch_rows;   // as many, for results that are not needed after this batch
};

// The expert's matrix in a stack of matrices of `rows` each.
inline Tensor matrix_of_expert(const Tensor& stack, int64_t expert, int64_t rows) {
  return stack.row_range({expert * rows, (expert + 1) * rows});
}

// The kernels of a mixture of experts. Types and conventions are those of ModelKernels.
class ExpertKernels {
 public:
  virtual ~ExpertKernels() = default;

  // `routes.probabilities` comes with the router's logits. This takes their softmax, and fills in all other
  // routes. Of equal logits, the lower expert wins. An expert's rows are in the order of their tokens.
  // counts (int32 [1, E]) = the rows of each expert
  virtual void route(const Routes& routes, Tensor counts) = 0;
  // routed[places[t, j]] = x[t], times weights[t, j] if those are given
  virtual void dispatch(Tensor x, Tensor places, Tensor weights, Tensor routed) = 0;
  // y[t] = residual[t] + Σ over j of weights[t, j] × routed[places[t, j]]. The weights and the residual are
  // optional, and the residual may be y.
  virtual void combine(Tensor routed, Tensor places, Tensor weights, Tensor residual, Tensor y) = 0;

  // Calls `kernels` on batches that together have all groups, perhaps on several threads at once. A CPU takes
  // one expert at a time through all of its kernels, so that the intermediate results stay in its cache. No
  // result depends on that.
  virtual void for_each_batch(ExpertGroups groups, const std::function<void(const ExpertBatch&)>& kernels) {
    const Range all{0, groups.back().rows.end};
    kernels({all, groups, all});
  }
  // ModelKernels' three matmuls of a linear layer, with each group's rows and its expert's matrix.
  virtual void grouped_linear(Tensor x, Tensor weights, ExpertGroups groups, Tensor y) = 0;
  virtual void grouped_input_gradient(Tensor dy, Tensor weights, ExpertGroups groups, Tensor dx) = 0;
  virtual void grouped_weight_gradient(Tensor dy, Tensor x, ExpertGroups groups, Tensor d_weights) = 0;
  // dots[r] (fp32) = a[r] · b[r]
  virtual void dot_rows(Tensor a, Tensor b, Tensor dots) = 0;

  // counts[s, e] = how many of sequence s's tokens chose expert e; see AuxLoss
  virtual void count_choices(Tensor choices, Tensor sequence_starts, Tensor counts) = 0;
  // Sets the gradient of the logits. `weight_gradients` (fp32) has, for each routed row, its weight times the
  // gradient of that weight. That product is all that a softmax needs, and it is the dot product of the
  // expert's activations with their gradient, so the experts' outputs need not be saved. `aux` is left out if
  // it has no counts.
  virtual void route_backward(const Routes& routes, Tensor weight_gradients, const AuxLoss& aux,
                              Tensor d_logits) = 0;
};

}  // namespace tlcoord
