#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/model/axis.h"

namespace tlcoord {

// A rectangle of a logical tensor, in its global coordinates.
struct Box {
  Range rows;
  Range cols;

  int64_t elements() const { return rows.size() * cols.size(); }
  bool operator==(const Box&) const = default;
};

inline Box intersect(const Box& a, const Box& b) {
  return {intersect(a.rows, b.rows), intersect(a.cols, b.cols)};
}

// Random initial values are normally distributed, unless they have a `uniform_bound`.
struct Init {
  double mean = 0;
  double standard_deviation = 0;
  double uniform_bound = 0;
};

// One logical tensor of the model, whatever the layout. A matrix is [out, in]; a vector is one row.
// Checkpoints and random initial weights depend on the name, so a name never changes.
struct ParameterSpec {
  std::string name;
  int64_t rows = 1;
  int64_t cols = 0;
  bool is_matrix = false;  // only matrices get weight decay
  Init init;

  std::optional<Axis> rows_sharded_over;
  std::optional<Axis> cols_sharded_over;
  // K and V have only as many distinct shards as KV heads. With more TP ranks, neighbours hold copies of a
  // shard, and each computes a part of its gradient. 0: no limit.
  int64_t most_shards = 0;
  // The axes, besides dp and cp, along which ranks hold copies and each computes only a part of the gradient.
  AxisSet gradient_summed_over;

  // The number of the expert that it belongs to. Expert parallelism gives each expert to only some replicas.
  std::optional<int> expert;

  bool acts_on_hidden_states = false;  // so sequence parallelism divides its gradient over TP
  bool is_vocabulary = false;          // it has a row for each token, and its shards are padded
  bool is_fused = false;  // it lies directly after the parameter before it, so that one matmul covers both
  bool is_tied_copy = false;  // an earlier block has the parameter of this name
  bool is_adapter = false;    // LoRA's A or B
  bool is_frozen = false;     // it has no gradient or optimizer state, and is in no checkpoint

  Box whole() const { return {{0, rows}, {0, cols}}; }
  bool is_sharded_over(Axis axis) const { return rows_sharded_over == axis || cols_sharded_over == axis; }
};

using ParameterSpecs = std::vector<ParameterSpec>;

// Into how many distinct shards `ranks` cut a tensor.
constexpr int64_t distinct_shards(int ranks, int64_t most_shards) {
  return most_shards > 0 ? std::min<int64_t>(ranks, most_shards) : ranks;
}

// The rows that each TP rank reserves for its shard of a vocabulary. A GPU's matmuls are several times faster
// when their sides are multiples of 64.
constexpr int64_t padded_vocabulary_shard(int64_t vocabulary, int tp) {
  return round_up(ceil_div(vocabulary, tp), 64);
}

}  // namespace tlcoord
