#include "common/plan/mesh.h"

#include <fmt/core.h>

#include "common/base/text.h"
#include "proto/job/parallel.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

// `layout` is a Plan or a Parallel.
template <typename Layout>
Mesh mesh_from(const Layout& layout, int dp) {
  Mesh mesh;
  mesh.sizes[Axis::kDp] = dp;
  mesh.sizes[Axis::kTp] = layout.tp();
  mesh.sizes[Axis::kPp] = layout.pp();
  mesh.sizes[Axis::kCp] = std::max(1, layout.cp());
  mesh.ep = std::max(1, layout.ep());
  const bool names_cp = layout.order_size() == std::ssize(kAxes);
  size_t next = 0;
  for (const int named : layout.order()) {
    const auto axis = static_cast<Axis>(named);
    if (axis == Axis::kTp && !names_cp) mesh.order.at(next++) = Axis::kCp;
    mesh.order.at(next++) = axis;
  }
  return mesh;
}

std::string list_by_axis(const Mesh& mesh, const ByAxis<int>& values, std::string_view separator) {
  std::vector<std::string> parts;
  for (const Axis axis : kAxes) {
    if (axis != Axis::kCp || mesh.size(axis) > 1)
      parts.push_back(fmt::format("{} {}", name_of(axis), values[axis]));
  }
  return join(parts, separator);
}

}  // namespace

Mesh Mesh::of(const v1::Plan& plan) { return mesh_from(plan, plan.dp()); }

Mesh Mesh::of(const v1::Parallel& parallel, int dp) { return mesh_from(parallel, dp); }

int Mesh::size() const {
  int ranks = 1;
  for (const Axis axis : kAxes) ranks *= size(axis);
  return ranks;
}

int Mesh::stride(Axis axis) const {
  int ranks = 1;
  for (auto inner = order.rbegin(); *inner != axis; ++inner) ranks *= size(*inner);
  return ranks;
}

int Mesh::tensor_granule() const { return size(Axis::kTp) > 1 ? std::max(1, reach(Axis::kTp)) : 1; }

int Mesh::rank_at(Coordinate at) const {
  int rank = 0;
  for (const Axis axis : order) rank = rank * size(axis) + at[axis];
  return rank;
}

Coordinate Mesh::coordinate_of(int rank) const {
  Coordinate at;
  for (const Axis axis : order) at[axis] = rank / stride(axis) % size(axis);
  return at;
}

std::vector<int> Mesh::group_of(int rank, Axis axis) const {
  const Coordinate at = coordinate_of(rank);
  std::vector<int> group;
  for (int index = 0; index < size(axis); ++index) group.push_back(rank_at(at.with(axis, index)));
  return group;
}

std::vector<std::vector<int>> Mesh::groups(Axis axis) const {
  std::vector<std::vector<int>> all;
  for (int rank = 0; rank < size(); ++rank) {
    if (coordinate_of(rank)[axis] == 0) all.push_back(group_of(rank, axis));
  }
  return all;
}

std::vector<int> Mesh::expert_group_of(int rank) const {
  const std::vector<int> replicas = group_of(rank, Axis::kDp);
  const auto first = replicas.begin() + coordinate_of(rank)[Axis::kDp] / ep * ep;
  return {first, first + ep};
}

std::vector<std::vector<int>> Mesh::expert_groups() const {
  std::vector<std::vector<int>> all;
  for (int rank = 0; rank < size(); ++rank) {
    if (coordinate_of(rank)[Axis::kDp] % ep == 0) all.push_back(expert_group_of(rank));
  }
  return all;
}

std::string Mesh::to_string() const {
  std::string text = list_by_axis(*this, sizes, " × ");
  if (ep > 1) text.insert(text.find(" × "), fmt::format(" (ep {})", ep));
  return text;
}

std::string Mesh::place_of(int rank) const { return list_by_axis(*this, coordinate_of(rank), ", "); }

}  // namespace tlcoord
