#pragma once

#include "common/plan/buckets.h"
#include "common/plan/zero.h"

namespace tlcoord {

// The kinds of training state: three for each weight, and gradient compression's own (its residuals).
enum class Role { kWeight, kFirstMoment, kSecondMoment, kResidual };
inline constexpr std::array kRoles = {Role::kWeight, Role::kFirstMoment, Role::kSecondMoment};

// The runs of the arena that the rank at `at` updates.
StoredRuns updated_runs(const v1::Plan& plan, const ParameterLayout& layout, Coordinate at);

// Offloaded state passes through this many sets of buffers: one is fetched, one updated and one written back.
inline constexpr int kOffloadBuffers = 3;

// Where the optimizer's state is.
struct OptimizerLayout {
  Role first_role = Role::kFirstMoment;  // if the stored weights are bf16, it has the fp32 ones too
  int64_t elements = 0;                  // of each role
  int64_t in_a_turn = 0;  // of those, how many one turn of the update takes: all, unless they are offloaded
  int buffers = 1;        // of that size

  int64_t on_device() const { return buffers * in_a_turn; }

  int64_t roles() const { return std::ssize(kRoles) - static_cast<int>(first_role); }
};
OptimizerLayout lay_out_optimizer(const v1::Plan& plan, const ParameterLayout& layout);

// Some of a logical tensor, which lies in one run of the arena.
struct OwnedBox {
  std::string name;
  Box box;
  int64_t offset = 0;

  Range span() const { return {offset, offset + box.elements()}; }
};

// What a rank saves, and counts in the gradient norm. Every element of the model has one owner.
struct Ownership {
  std::vector<OwnedBox> weights;
  std::vector<OwnedBox> residuals;  // all of its own, as a tensor of one row
};
Ownership ownership_of(const v1::Plan& plan, const ParameterLayout& layout, Coordinate at);

// The most that a shard takes: a replica's whole part of the model, or where replicas differ, one rank's.
int64_t shard_bytes(const v1::Plan& plan, const ParameterLayout& layout);

// Equal for two ranks, even under two plans, if their arenas hold the same values in the same places after
// any step. One can then take over the other's state as it is. It does not cover residuals, which no two
// ranks share.
uint64_t model_shard_fingerprint(const v1::Plan& plan, Coordinate at);

// Equal for two plans if one can go on with the other's residuals. Empty if it has none.
std::string residuals_fingerprint(const v1::Plan& plan);

}  // namespace tlcoord
