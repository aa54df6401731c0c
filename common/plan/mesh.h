#pragma once

#include <vector>

#include "proto/plan.pb.h"

namespace tlcoord {

enum class Axis { kData, kTensor, kPipeline };

struct Coordinate {
  int dp = 0;
  int tp = 0;
  int pp = 0;
};

// The grid of ranks. Every group is a line through it.
struct Mesh {
  int dp = 1;
  int tp = 1;
  int pp = 1;

  static Mesh of(const v1::Plan& plan) { return {plan.dp(), plan.tp(), plan.pp()}; }

  int size() const { return dp * tp * pp; }
  int rank_at(Coordinate at) const { return (at.dp * pp + at.pp) * tp + at.tp; }
  Coordinate coordinate_of(int rank) const {
    return {.dp = rank / (tp * pp), .tp = rank % tp, .pp = rank / tp % pp};
  }

  // The ranks that differ from `rank` only along `axis`, in order.
  std::vector<int> group_of(int rank, Axis axis) const;
  std::vector<std::vector<int>> groups(Axis axis) const;

  std::string to_string() const;  // "dp 2 × tp 1 × pp 3"
  bool operator==(const Mesh&) const = default;
};

}  // namespace tlcoord
