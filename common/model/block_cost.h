#pragma once

namespace tlcoord {

// Attention scores that one query computes, over all heads and averaged over a sequence's positions.
struct ScoreCost {
  double scores = 0;
  double multiply_adds = 0;  // of one of the matmuls that make or use them
};

// The work of one token's forward pass through some blocks, before TP divides it. Costs add up over blocks.
struct BlockCost {
  double blocks = 0;
  double weights = 0;            // that the blocks store and read
  double matmul_work = 0;        // multiply-adds with weights
  double adapter_weights = 0;    // LoRA's, which the two above leave out; each takes one multiply-add
  double embedding_lookups = 0;  // elements fetched from a table

  // Mixtures of experts. `weights` has all experts, and `matmul_work` only those that a token uses.
  double experts = 0;
  double expert_weights = 0;   // their part of `weights`
  double expert_work = 0;      // their part of `matmul_work`
  double routed_elements = 0;  // of the hidden states that are sent to experts
  double sparse_blocks = 0;
  // Elements that norms, activation functions and the like read or write.
  double replicated_traffic = 0;  // on every TP rank
  double sharded_traffic = 0;     // divided among the TP ranks
  ScoreCost causal;               // if a kernel skips only the future
  ScoreCost windowed;             // if it also skips what lies outside a sliding window
  // TP all-reduces of the hidden states.
  double forward_all_reduces = 0;
  double backward_all_reduces = 0;
  // What full activation checkpointing does not run again: the projection that makes a layer's output.
  double spared_matmul_work = 0;
  double spared_all_reduces = 0;

  // With attention's two matmuls.
  double multiply_adds() const { return matmul_work + 2 * causal.multiply_adds; }

  BlockCost& operator+=(const BlockCost& other) {
    for (const auto part :
         {&BlockCost::blocks, &BlockCost::weights, &BlockCost::matmul_work, &BlockCost::adapter_weights,
          &BlockCost::embedding_lookups, &BlockCost::experts, &BlockCost::expert_weights,
          &BlockCost::expert_work, &BlockCost::routed_elements, &BlockCost::sparse_blocks,
          &BlockCost::replicated_traffic, &BlockCost::sharded_traffic, &BlockCost::forward_all_reduces,
          &BlockCost::backward_all_reduces, &BlockCost::spared_matmul_work, &BlockCost::spared_all_reduces})
      this->*part += other.*part;
    for (const auto part : {&BlockCost::causal, &BlockCost::windowed}) {
      (this->*part).scores += (other.*part).scores;
      (this->*part).multiply_adds += (other.*part).multiply_adds;
    }
    return *this;
  }
};

}  // namespace tlcoord
