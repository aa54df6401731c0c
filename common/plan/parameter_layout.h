#pragma once

#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "common/plan/mesh.h"
#include "common/plan/stages.h"
#include "common/plan/zero.h"

namespace tlcoord {

// What one rank holds of a logical tensor.
struct ParameterShard {
  ParameterSpec spec;
  Box box;
  int64_t offset = 0;    // in elements; the same in the arenas of weights and gradients
  int64_t reserved = 0;  // elements, with a vocabulary's padding
  int64_t block = 0;     // the gradient is complete after this block's backward pass
  // Where several ranks hold the same box, one of them saves it and counts it in the gradient norm.
  bool is_original = false;  // the one among the ranks of this replica
  bool owned = false;        // the one among all replicas; under ZeRO, those of the first ZeRO group

  Range span() const { return {offset, offset + box.elements()}; }
};

// A run of the arena that no gradient bucket reaches out of.
struct Segment {
  Range span;
  bool is_compressed = false;
  WeightKind kind = WeightKind::kDense;
};

// What one rank stores of these segments if ZeRO divides them.
int64_t size_of_zero_shard(const v1::Plan& plan, const std::vector<Segment>& segments);

// What one rank holds of a frozen tensor. These lie in an arena of their own, which is loaded once and only
// read.
struct FrozenShard {
  ParameterSpec spec;
  Box box;
  DType dtype = DType::kFloat32;
  int64_t offset_bytes = 0;
  int64_t reserved = 0;  // elements, with a vocabulary's padding
};

// The runs of the arenas that hold what one block uses. From ZeRO-2 on, a ZeRO group divides each evenly.
struct BlockRuns {
  std::vector<Segment> trained;
  std::vector<Segment> frozen;  // in bytes

  int64_t trained_elements() const;
  int64_t frozen_bytes() const;
};

// Where a rank's parameters lie in its arenas. Under ZeRO, a rank stores only some runs of an arena.
struct ParameterLayout {
  std::vector<ParameterShard> shards;  // of the trained parameters, by offset
  std::vector<Segment> segments;
  int64_t granule = 0;   // that segments and buckets are multiples of
  int64_t elements = 0;  // with padding, which stays zero
  int first_expert = 0;  // of those in each layer that the rank holds

  std::vector<FrozenShard> frozen{};
  int64_t frozen_bytes = 0;

  // From ZeRO-2 on. A tied embedding is in the runs of two blocks.
  std::map<int64_t, BlockRuns> by_block{};
  std::vector<Segment> frozen_segments{};

  // The rank must hold this parameter.
  const ParameterShard& shard(std::string_view name) const;
  // The shards that overlap `span`.
  std::span<const ParameterShard> shards_in(Range span) const;
  // Cuts `span` into the longest runs of shards that agree in `has`, so that one kernel covers many. Padding
  // goes with the shard before it.
  std::vector<std::pair<Range, bool>> runs_in(Range span, bool (*has)(const ParameterShard&)) const;
};

// All ranks of one stage get the same offsets. The order in which a gradient reduction adds an element's
// terms depends on its offset, so this is what keeps the copies of a weight in a TP group bit-equal.
ParameterLayout lay_out_parameters(const v1::Plan& plan, Coordinate at);

}  // namespace tlcoord
