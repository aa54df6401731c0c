#include "common/data/samples.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "common/base/hash.h"

namespace tlcoord {
namespace {

constexpr uint64_t kFeistelRounds = 6;

}  // namespace

// A Feistel network permutes a power of four, and values past `count` go through it again.
// Checkpoints resume in this order, so it never changes.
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

StreamSamples::StreamSamples(std::vector<TokenFile> files, int sequence_length,
                             std::optional<int64_t> shuffle_seed)
    : files_(std::move(files)), sequence_length_(sequence_length), shuffle_seed_(shuffle_seed) {
  TL_ASSERT(!files_.empty());
  int64_t end = 0;
  for (const TokenFile& file : files_) ends_.push_back(end += file.size());
}

uint64_t StreamSamples::fingerprint() const {
  uint64_t hash = 0;
  for (const TokenFile& file : files_) hash = file.fingerprint(hash);
  return hash;
}

void StreamSamples::fill(int64_t position, std::span<int32_t> inputs, std::span<int32_t> targets) {
  const int64_t index =
      shuffle_seed_ ? shuffled_index(position, count(), *shuffle_seed_) : position % count();
  read(index * sequence_length_, inputs);
  read(index * sequence_length_ + 1, targets);
}

void StreamSamples::read(int64_t first, std::span<int32_t> out) const {
  while (!out.empty()) {
    const auto end = std::upper_bound(ends_.begin(), ends_.end(), first);
    const TokenFile& file = files_[end - ends_.begin()];
    const int64_t taken = std::min(std::ssize(out), *end - first);
    file.read(first - (*end - file.size()), out.first(taken));
    out = out.subspan(taken);
    first += taken;
  }
}

}  // namespace tlcoord
