#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace tlcoord {

struct Sequence {
  int64_t index = 0;  // of its prompt
  std::vector<int32_t> tokens;
  size_t prompt_length = 0;
  size_t cached = 0;  // the tokens that have been through the model

  std::span<const int32_t> completion() const { return std::span(tokens).subspan(prompt_length); }
};

// What goes through the model at once: the newest token of some sequences, and parts of prompts.
struct TokenPass {
  std::vector<int32_t> tokens;
  std::vector<int32_t> sequences;  // each token's place in the cache
  std::vector<int32_t> positions;
  std::vector<int32_t> last_rows;  // the tokens whose successors are sampled
  std::vector<uint64_t> seeds;     // one for each of those
};

struct BatchRules {
  size_t pass_tokens = 0;  // at least the batch's size
  size_t max_new_tokens = 0;
  size_t max_length = 0;
  int64_t seed = 0;
  std::vector<int32_t> end_tokens;

  bool is_end(int32_t token) const;
};

// The sequences of one micro-batch. One that ends makes room for another at the very next pass.
class ContinuousBatch {
 public:
  // Its sequences take the places of the cache from `first_place` on.
  ContinuousBatch(const BatchRules& rules, int size, int first_place)
      : rules_(rules), places_(size), first_place_(first_place) {}

  int64_t size() const { return static_cast<int64_t>(taken_places_); }
  // Also false once the next pass is full, so that a prompt goes where it can start.
  bool has_room() const;
  void admit(int64_t index, std::vector<int32_t> prompt);

  void begin_pass();
  // Gives an empty pass one token that changes no sequence.
  void fill_empty_pass();
  const TokenPass& pass() const { return pass_; }
  // Takes a token for each of the pass's `last_rows`, and returns the sequences that have ended.
  std::vector<Sequence> end_pass(std::span<const int32_t> sampled);

 private:
  const BatchRules& rules_;
  std::vector<std::optional<Sequence>> places_;
  int first_place_;
  size_t waiting_tokens_ = 0;
  size_t taken_places_ = 0;
  TokenPass pass_;
};

}  // namespace tlcoord
