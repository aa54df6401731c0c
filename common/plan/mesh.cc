#include "common/plan/mesh.h"

#include <fmt/core.h>

namespace tlcoord {
namespace {

int& along(Coordinate& at, Axis axis) {
  if (axis == Axis::kData) return at.dp;
  return axis == Axis::kTensor ? at.tp : at.pp;
}

}  // namespace

std::vector<int> Mesh::group_of(int rank, Axis axis) const {
  Coordinate extent{dp, tp, pp};
  Coordinate at = coordinate_of(rank);
  std::vector<int> group;
  for (along(at, axis) = 0; along(at, axis) < along(extent, axis); ++along(at, axis))
    group.push_back(rank_at(at));
  return group;
}

std::vector<std::vector<int>> Mesh::groups(Axis axis) const {
  std::vector<std::vector<int>> all;
  for (int rank = 0; rank < size(); ++rank) {
    Coordinate at = coordinate_of(rank);
    if (along(at, axis) == 0) all.push_back(group_of(rank, axis));
  }
  return all;
}

std::string Mesh::to_string() const { return fmt::format("dp {} × tp {} × pp {}", dp, tp, pp); }

}  // namespace tlcoord
