#include "common/model/blocks/moe.h"

#include <fmt/format.h>

#include "common/base/arithmetic.h"

namespace tlcoord {
namespace {

// Under expert parallelism, this many turns hold a quarter more than an even share of the routed rows. More
// turns would hide more of the all-to-alls, and make the matmuls smaller.
constexpr int64_t kSavedTurns = 4;

int64_t turn_capacity(int64_t routed_rows, int ep) {
  return ep == 1 ? routed_rows : ceil_div(routed_rows + routed_rows / 4, kSavedTurns);
}

}  // namespace

std::string MoeSpec::weight_name(int expert, const char* matrix) const {
  return fmt::format("{}experts.{}.{}.weight", prefix, expert, matrix);
}

void MoeSpec::add_parameters(ParameterSpecs& parameters) const {
  norm.add_parameters(parameters);
  // Every TP rank routes all tokens, and knows only its own part of each expert's output.
  parameters.push_back({.name = router_name(),
                        .rows = experts,
                        .cols = norm.size,
                        .is_matrix = true,
                        .init = {.standard_deviation = init_std},
                        .gradient_summed_over = AxisSet().with(Axis::kTp, true)});

  const auto add = [&](ParameterSpec matrix, int expert, const char* name) {
    matrix.name = weight_name(expert, name);
    matrix.is_matrix = true;
    matrix.init = {.standard_deviation = init_std};
    matrix.expert = expert;
    matrix.is_fused |= expert > 0;
    parameters.push_back(std::move(matrix));
  };
  const ParameterSpec up{.rows = intermediate_size, .cols = norm.size, .rows_sharded_over = Axis::kTp};
  const ParameterSpec down{.rows = norm.size, .cols = intermediate_size, .cols_sharded_over = Axis::kTp};
  ParameterSpec gate = up;
  gate.is_fused = true;
  for (int expert = 0; expert < experts; ++expert) {
    add(up, expert, "up");
    add(gate, expert, "gate");
  }
  for (int expert = 0; expert < experts; ++expert) add(down, expert, "down");
}

MoeSpec::Buffers MoeSpec::buffers(ActivationArena& arena) const {
  const PassShape& shape = arena.shape();
  const bool trains = shape.mode == Mode::kTraining;
  const int64_t routed = shape.tokens * experts_per_token;
  const int64_t capacity = turn_capacity(routed, shape.ep);
  const int64_t own_size = intermediate_size / shape.tp;
  const int64_t saved_turns = shape.ep == 1 ? 1 : kSavedTurns;
  const int64_t saved_rows = arena.keeps(Retention::kCostly) ? saved_turns * capacity : 0;
  const bool saves_all = shape.ep == 1 && saved_rows > 0;

  const auto by_token = [&](const char* name, int64_t cols, DType dtype) {
    return arena.saved(name, Retention::kCostly, shape.tokens, cols, dtype);
  };
  const auto floats_for_training = [&](const char* name, int64_t rows, int64_t cols) {
    return arena.temporary(name, trains ? rows : 0, cols, DType::kFloat32);
  };
  Buffers at{
      .normed = arena.saved_hidden("mlp.normed", Retention::kCheap, norm.size),
      .norm_stats = arena.saved_norm_stats("mlp.norm_stats", Retention::kCheap),
      .probabilities = by_token("moe.probabilities", experts, DType::kFloat32),
      .choices = by_token("moe.choices", experts_per_token, DType::kInt32),
      .weights = by_token("moe.weights", experts_per_token, DType::kFloat32),
      .places = by_token("moe.places", experts_per_token, DType::kInt32),
      .counts = arena.temporary("moe.counts", shape.ep, experts, DType::kInt32),
      .routed_x = arena.temporary("moe.routed_x", routed, norm.size, shape.dtype),
      .routed_dy = arena.gradient("moe.routed_dy", routed, norm.size),
      .routed_weight_gradients = floats_for_training("moe.routed_weight_gradients", routed, 1),
      .saved_up = arena.saved("moe.saved_up", Retention::kCostly, saved_rows, 2 * own_size, shape.dtype),
      .up = arena.temporary("moe.up", saves_all ? 0 : capacity, 2 * own_size, shape.dtype),
      .activated = arena.temporary("moe.activated", capacity, own_size, shape.dtype),
      .d_activated = arena.gradient("moe.d_activated", capacity, own_size),
      .d_up = arena.gradient("moe.d_up", capacity, 2 * own_size),
      .sequence_counts = floats_for_training("moe.sequence_counts", shape.cp * shape.tokens, experts),
      .d_logits = arena.gradient("moe.d_logits", experts),
      .d_normed = arena.gradient("d_normed", shape.hidden_rows(), norm.size)};
  if (shape.ep == 1) return at;

  const auto turn = [&](const char* x, const char* dy, const char* result, const char* weight_gradients) {
    return TurnBuffers{arena.temporary(x, capacity, norm.size, shape.dtype),
                       arena.gradient(dy, capacity, norm.size),
                       arena.temporary(result, capacity, norm.size, shape.dtype),
                       floats_for_training(weight_gradients, capacity, 1)};
  };
  at.turns = {turn("moe.x.0", "moe.dy.0", "moe.result.0", "moe.weight_gradients.0"),
              turn("moe.x.1", "moe.dy.1", "moe.result.1", "moe.weight_gradients.1")};
  return at;
}

BlockCost MoeSpec::cost(int64_t /*sequence_length*/) const {
  const auto router = static_cast<double>(experts * norm.size);
  const auto routed = static_cast<double>(experts_per_token * norm.size);
  const double active = experts_per_token * expert_weights();
  return {.blocks = 1,
          .weights = router + experts * expert_weights(),
          .matmul_work = router + active,
          .experts = static_cast<double>(experts),
          .expert_weights = experts * expert_weights(),
          .expert_work = active,
          .routed_elements = routed,
          .sparse_blocks = 1,
          .replicated_traffic = 6.0 * norm.size + 2 * routed,
          .sharded_traffic = 6.0 * experts_per_token * intermediate_size,
          .forward_all_reduces = 1,
          .backward_all_reduces = 1,
          .spared_matmul_work = active / 3,
          .spared_all_reduces = 1};
}

std::optional<std::string> MoeSpec::tp_problem(int tp) const {
  if (intermediate_size % tp == 0) return std::nullopt;
  return fmt::format("tp {} does not divide an expert's intermediate size of {}", tp, intermediate_size);
}

}  // namespace tlcoord
