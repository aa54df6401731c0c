#pragma once

#include <array>
#include <cstddef>

namespace tlcoord {

// The axes of the device mesh: data, tensor, pipeline and context parallelism. The mesh, the process groups
// and a checkpoint's manifest all loop over kAxes, so a new axis starts here and in v1::MeshAxis, which has
// the same numbers.
enum class Axis { kDp, kTp, kPp, kCp };
inline constexpr std::array kAxes = {Axis::kDp, Axis::kTp, Axis::kPp, Axis::kCp};

constexpr const char* name_of(Axis axis) {
  switch (axis) {
    case Axis::kDp: return "dp";
    case Axis::kTp: return "tp";
    case Axis::kPp: return "pp";
    case Axis::kCp: return "cp";
  }
  return "";
}

// One value for each axis.
template <typename T>
class ByAxis {
 public:
  ByAxis() = default;
  explicit ByAxis(const T& everywhere) { values_.fill(everywhere); }

  T& operator[](Axis axis) { return values_[static_cast<size_t>(axis)]; }
  const T& operator[](Axis axis) const { return values_[static_cast<size_t>(axis)]; }
  // A copy with another value for `axis`.
  ByAxis with(Axis axis, T value) const {
    ByAxis changed = *this;
    changed[axis] = value;
    return changed;
  }
  bool operator==(const ByAxis&) const = default;

 private:
  std::array<T, kAxes.size()> values_{};
};

using AxisSet = ByAxis<bool>;

// A rank's index along each axis.
using Coordinate = ByAxis<int>;

}  // namespace tlcoord
