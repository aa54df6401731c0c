#pragma once

#include <string>
#include <vector>

#include "common/model/axis.h"
#include "proto/forward.h"

namespace tlcoord {

// The grid of ranks. A process group is a line through it along one axis.
struct Mesh {
  ByAxis<int> sizes{1};
  std::array<Axis, kAxes.size()> order = {Axis::kDp, Axis::kPp, Axis::kCp, Axis::kTp};  // outermost first

  // Expert parallelism adds no ranks. It is the inner part of the dp axis: each run of this many neighbouring
  // replicas divides the experts between them.
  int ep = 1;

  static Mesh of(const v1::Plan& plan);
  // As the job states it, but with `dp` replicas.
  static Mesh of(const v1::Parallel& parallel, int dp);

  int size() const;
  int size(Axis axis) const { return sizes[axis]; }
  int rank_at(Coordinate at) const;
  Coordinate coordinate_of(int rank) const;
  // How far apart the ranks of two neighbours along `axis` are.
  int stride(Axis axis) const;
  // Each group along `axis` lies within an aligned run of this many ranks.
  int reach(Axis axis) const { return stride(axis) * size(axis); }
  // A node whose number of ranks is a multiple of this holds only whole TP groups.
  int tensor_granule() const;

  // The ranks that differ from `rank` only along `axis`, in order.
  std::vector<int> group_of(int rank, Axis axis) const;
  std::vector<std::vector<int>> groups(Axis axis) const;
  // The same along ep.
  std::vector<int> expert_group_of(int rank) const;
  std::vector<std::vector<int>> expert_groups() const;

  // cp and ep are named only if they are above 1.
  std::string to_string() const;         // "dp 2 × tp 1 × pp 3"
  std::string place_of(int rank) const;  // "dp 0, tp 1, pp 2"
  bool operator==(const Mesh&) const = default;
};

}  // namespace tlcoord
