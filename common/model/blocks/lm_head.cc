#include "common/model/blocks/lm_head.h"

#include <fmt/core.h>

namespace tlcoord {
namespace {

constexpr int64_t kLeastRowsAtOnce = 128;  // below this the head's matmuls are slow

int64_t logit_rows(const PassShape& shape, int64_t vocabulary_shard) {
  // Sampling a token takes every TP rank's logits.
  if (shape.mode == Mode::kDecoding) return shape.tp * shape.sequences;
  return even_part(shape.tokens, std::max(kLeastRowsAtOnce, shape.logits_at_once / vocabulary_shard));
}

}  // namespace

void LmHeadSpec::add_parameters(ParameterSpecs& parameters) const {
  norm.add_parameters(parameters);
  parameters.push_back(table.parameter());
  parameters.back().is_tied_copy = table.is_tied;
}

LmHeadSpec::Buffers LmHeadSpec::buffers(ActivationArena& arena) const {
  const PassShape& shape = arena.shape();
  const int64_t vocabulary = padded_vocabulary_shard(table.vocab_size, shape.tp);
  const int64_t rows = logit_rows(shape, vocabulary);
  const bool needs_slopes = soft_cap && shape.mode == Mode::kTraining;
  return {
      .last_hidden = arena.temporary("head.last_hidden", shape.sequences, norm.size, shape.dtype),
      .normed = arena.temporary("all_tokens.0", norm.size),
      .norm_stats = arena.temporary("head.norm_stats", shape.hidden_rows(), 2, DType::kFloat32),
      .logits = arena.temporary("logits", rows, vocabulary, shape.dtype),
      .soft_cap_slopes = arena.temporary("soft_cap_slopes", needs_slopes ? rows : 0, vocabulary, shape.dtype),
      .logit_stats = arena.temporary("logit_stats", shape.tp * rows, 3, DType::kFloat32),
      .d_normed = shape.mode == Mode::kDecoding
                      ? Buffer()
                      : arena.temporary(shape.is_sequence_parallel ? "all_tokens.1" : "d_normed", norm.size)};
}

BlockCost LmHeadSpec::cost(int64_t /*sequence_length*/) const {
  return {.weights = table.weights(), .matmul_work = table.weights(), .backward_all_reduces = 1};
}

std::optional<std::string> LmHeadSpec::tp_problem(int tp) const {
  if (ceil_div(table.vocab_size, tp) * (tp - 1) < table.vocab_size) return std::nullopt;
  return fmt::format("tp {} leaves a rank none of the vocabulary of {}", tp, table.vocab_size);
}

}  // namespace tlcoord
