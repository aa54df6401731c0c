#pragma once

#include <compare>
#include <span>
#include <string_view>
#include <vector>

#include "common/plan/mesh.h"
#include "common/plan/stages.h"
#include "common/plan/tensors.h"

namespace tlcoord {

// A place in a stage's forward pass.
struct Unit {
  int chunk = 0;
  int index = 0;

  auto operator<=>(const Unit&) const = default;
};

// The rows that each rank reserves for its part of a vocabulary. Products are several times faster on a GPU
// when their sides are round numbers.
constexpr int64_t padded_vocabulary_shard(int64_t vocabulary, int tp) {
  return round_up(ceil_div(vocabulary, tp), 64);
}

// What one rank holds of a logical tensor.
struct Piece {
  LogicalTensor tensor;
  Box box;
  int64_t offset = 0;        // in elements; the same in the arenas of weights and gradients
  Unit unit;                 // the gradient is complete after this unit's backward pass
  bool is_original = false;  // of the ranks of a replica that hold this box, exactly one has the original
  bool owned = false;        // and of those, one in all replicas

  int64_t reserved = 0;  // elements, with a vocabulary's padding

  Range span() const { return {offset, offset + box.elements()}; }
};

// A run of the arena that no bucket reaches out of.
struct Segment {
  Range span;
  bool is_compressed = false;
};

struct ParameterLayout {
  std::vector<Piece> pieces;  // by offset
  std::vector<Segment> segments;
  int64_t granule = 0;   // that segments and buckets are multiples of
  int64_t elements = 0;  // with padding, which stays zero

  // Those that reach into `span`.
  std::span<const Piece> pieces_in(Range span) const;
  // Cuts `span` into the longest runs of pieces that agree in `has`, so that one kernel covers many. The
  // padding goes with the piece before it.
  std::vector<std::pair<Range, bool>> runs_in(Range span, bool (*has)(const Piece&)) const;
  const Piece* find(std::string_view name) const;
  const Piece& piece(std::string_view name) const;
};

// The ranks of one stage get the same offsets. Sums over dp depend on an element's offset, so this is
// what keeps the copies of a weight in a tensor group bit-equal.
ParameterLayout lay_out_parameters(const v1::Plan& plan, Coordinate at);

}  // namespace tlcoord
