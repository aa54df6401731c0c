#include "common/data/sample_order.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <utility>

#include "common/base/error.h"
#include "common/base/hash.h"

namespace tlcoord {
namespace {

constexpr uint64_t kFeistelRounds = 6;

struct Place {
  size_t part = 0;
  int64_t index = 0;
};

// Samples of other sources, each found by `locate`.
class Selection final : public SampleSource {
 public:
  // `salt` is what the fingerprint must know of the selection, besides its parts.
  Selection(std::vector<SharedSamples> parts, int64_t count, std::optional<uint64_t> salt,
            std::function<Place(int64_t)> locate)
      : parts_(std::move(parts)), count_(count), salt_(salt), locate_(std::move(locate)) {}

  int64_t count() const override { return count_; }
  uint64_t fingerprint() const override {
    uint64_t hash = parts_.front()->fingerprint();
    for (size_t part = 1; part < parts_.size(); ++part) hash = scramble(hash) + parts_[part]->fingerprint();
    return salt_ ? scramble(hash + *salt_) : hash;
  }
  bool lengths_vary() const override {
    return std::ranges::any_of(parts_, [](const SharedSamples& part) { return part->lengths_vary(); });
  }
  int64_t tokens(int64_t index) const override {
    const Place place = locate_(index);
    return parts_[place.part]->tokens(place.index);
  }
  TokenSample read(int64_t index) const override {
    const Place place = locate_(index);
    return parts_[place.part]->read(place.index);
  }

 private:
  std::vector<SharedSamples> parts_;
  int64_t count_;
  std::optional<uint64_t> salt_;
  std::function<Place(int64_t)> locate_;
};

int64_t total_count(const std::vector<SharedSamples>& parts) {
  int64_t count = 0;
  for (const SharedSamples& part : parts) count += part->count();
  return count;
}

// value × numerator / denominator, rounded down, without overflow
int64_t scaled(int64_t value, int64_t numerator, int64_t denominator) {
  return static_cast<int64_t>(__int128_t{value} * numerator / denominator);
}

}  // namespace

// A Feistel network permutes a power of four, and values past `count` go through it again.
int64_t shuffled_index(int64_t position, int64_t count, int64_t seed) {
  const uint64_t key = scramble(scramble(seed) + position / count);
  const auto half_bits = (std::bit_width(static_cast<uint64_t>(count)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  uint64_t index = position % count;
  do {
    uint64_t left = index >> half_bits;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < kFeistelRounds; ++round) {
      left = std::exchange(right, left ^ (scramble(key + right * kFeistelRounds + round) & mask));
    }
    index = left << half_bits | right;
  } while (index >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(index);
}

SharedSamples in_epochs(SharedSamples samples, std::optional<int64_t> shuffle_seed) {
  const int64_t count = samples->count();
  const auto locate = [count, shuffle_seed](int64_t position) {
    return Place{.index = shuffle_seed ? shuffled_index(position, count, *shuffle_seed) : position % count};
  };
  return std::make_shared<Selection>(std::vector{std::move(samples)}, count, std::nullopt, locate);
}

// The first part takes evenly spaced positions, the second does so among the positions that are left, and so
// on.
SharedSamples mixture_of(std::vector<SharedSamples> parts, const std::vector<double>& weights) {
  constexpr int64_t kWhole = int64_t{1} << 40;
  TL_ASSERT(parts.size() == weights.size());
  std::vector<int64_t> shares;  // of what the earlier parts leave
  uint64_t salt = 0;
  for (auto weight = weights.begin(); weight + 1 < weights.end(); ++weight) {
    shares.push_back(static_cast<int64_t>(*weight / std::accumulate(weight, weights.end(), 0.0) * kWhole));
    salt = scramble(salt + (shares.back() >> 10U));
  }
  const auto locate = [shares](int64_t position) {
    for (size_t part = 0; part < shares.size(); ++part) {
      const auto taken_before = [&](int64_t at) { return (scaled(2 * at, shares[part], kWhole) + 1) / 2; };
      if (taken_before(position + 1) > taken_before(position)) return Place{part, taken_before(position)};
      position -= taken_before(position);
    }
    return Place{shares.size(), position};
  };
  const int64_t count = total_count(parts);
  return std::make_shared<Selection>(std::move(parts), count, salt, locate);
}

SplitSamples split_samples(const SharedSamples& samples, int64_t held_out, int64_t seed) {
  const int64_t count = samples->count();
  TL_ASSERT(held_out > 0 && held_out < count);
  const auto chosen_in = [=](int64_t stretch) {
    const int64_t begin = scaled(stretch, count, held_out);
    const auto size = static_cast<uint64_t>(scaled(stretch + 1, count, held_out) - begin);
    return begin + static_cast<int64_t>(scramble(scramble(~static_cast<uint64_t>(seed)) + stretch) % size);
  };
  const auto locate_held_out = [=](int64_t index) { return Place{.index = chosen_in(index)}; };
  // A kept sample comes after each held-out one that has at most `index` kept samples before it.
  const auto locate_kept = [=](int64_t index) {
    int64_t low = 0;
    for (int64_t high = held_out; low < high;) {
      const int64_t middle = std::midpoint(low, high);
      if (chosen_in(middle) - middle <= index) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return Place{.index = index + low};
  };
  return {.kept = std::make_shared<Selection>(std::vector{samples}, count - held_out, held_out, locate_kept),
          .held_out = std::make_shared<Selection>(std::vector{samples}, held_out, scramble(seed) + held_out,
                                                  locate_held_out)};
}

SharedSamples joined(std::vector<SharedSamples> parts) {
  std::vector<int64_t> counts;
  for (const SharedSamples& part : parts) counts.push_back(part->count());
  const auto locate = [counts](int64_t index) {
    size_t part = 0;
    for (; index >= counts[part]; ++part) index -= counts[part];
    return Place{part, index};
  };
  const int64_t count = total_count(parts);
  return std::make_shared<Selection>(std::move(parts), count, std::nullopt, locate);
}

}  // namespace tlcoord
