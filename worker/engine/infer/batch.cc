#include "worker/engine/infer/batch.h"

#include <algorithm>
#include <utility>

#include "common/base/hash.h"

namespace tlcoord {

bool BatchRules::is_end(int32_t token) const {
  return std::count(end_tokens.begin(), end_tokens.end(), token) > 0;
}

bool ContinuousBatch::has_room() const {
  return taken_places_ < places_.size() && waiting_tokens_ < rules_.pass_tokens;
}

void ContinuousBatch::admit(int64_t index, std::vector<int32_t> prompt) {
  const size_t length = prompt.size();
  *std::find(places_.begin(), places_.end(), std::nullopt) = {index, std::move(prompt), length};
  ++taken_places_;
  waiting_tokens_ += length;
}

void ContinuousBatch::begin_pass() {
  pass_ = {};
  // Every sequence gets a token, and prompts share what is left.
  size_t spare = rules_.pass_tokens - taken_places_;
  for (size_t place = 0; place < places_.size(); ++place) {
    if (!places_[place]) continue;
    Sequence& sequence = *places_[place];
    const size_t count = std::min(sequence.tokens.size() - sequence.cached, 1 + spare);
    spare -= count - 1;
    waiting_tokens_ -= count;
    for (const size_t end = sequence.cached + count; sequence.cached < end; ++sequence.cached) {
      pass_.tokens.push_back(sequence.tokens[sequence.cached]);
      pass_.sequences.push_back(first_place_ + static_cast<int32_t>(place));
      pass_.positions.push_back(static_cast<int32_t>(sequence.cached));
    }
    if (sequence.cached < sequence.tokens.size()) continue;
    pass_.last_rows.push_back(static_cast<int32_t>(pass_.tokens.size()) - 1);
    pass_.seeds.push_back(scramble(scramble(scramble(rules_.seed) + sequence.index) + sequence.cached));
  }
}

// The batch then has no sequences, so the token may take any of its places in the cache.
void ContinuousBatch::fill_empty_pass() {
  if (pass_.tokens.empty()) pass_ = {.tokens = {0}, .sequences = {first_place_}, .positions = {0}};
}

std::vector<Sequence> ContinuousBatch::end_pass(std::span<const int32_t> sampled) {
  std::vector<Sequence> ended;
  for (size_t i = 0; i < pass_.last_rows.size(); ++i) {
    std::optional<Sequence>& place = places_[pass_.sequences[pass_.last_rows[i]] - first_place_];
    place->tokens.push_back(sampled[i]);
    if (rules_.is_end(sampled[i]) || place->completion().size() == rules_.max_new_tokens ||
        place->tokens.size() == rules_.max_length) {
      ended.push_back(*std::exchange(place, std::nullopt));
      --taken_places_;
    } else {
      ++waiting_tokens_;
    }
  }
  return ended;
}

}  // namespace tlcoord
