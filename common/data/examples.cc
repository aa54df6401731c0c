#include "common/data/examples.h"

#include <algorithm>

#include "common/base/hash.h"

namespace tlcoord {

ExampleSamples::ExampleSamples(std::vector<TokenFile> files, int sequence_length,
                               std::optional<int64_t> shuffle_seed)
    : files_(std::move(files)), sequence_length_(sequence_length), shuffle_seed_(shuffle_seed) {
  int64_t end = 0;
  for (const TokenFile& file : files_) {
    for (int64_t i = 0; i < file.examples(); ++i) {
      const TokenFile::Example example = file.example(i);
      boundaries_hash_ = scramble(scramble(boundaries_hash_ + example.prompt) + example.tokens.size());
      longest_ = std::max(longest_, example.tokens.size() - 1);
      if (example.prompt > sequence_length) {
        kept_before_.push_back(end + i - left_out());
      } else if (example.tokens.size() - 1 > sequence_length) {
        ++cut_;
      }
    }
    ends_.push_back(end += file.examples());
  }
  TL_ASSERT(end > 0);
}

uint64_t ExampleSamples::fingerprint() const {
  uint64_t hash = boundaries_hash_ + left_out();
  for (const TokenFile& file : files_) hash = file.fingerprint(hash);
  return hash;
}

ExampleSamples::Sample ExampleSamples::sample_at(int64_t position) const {
  int64_t index = shuffle_seed_ ? shuffled_index(position, count(), *shuffle_seed_) : position % count();
  index += std::ranges::upper_bound(kept_before_, index) - kept_before_.begin();
  const auto end = std::upper_bound(ends_.begin(), ends_.end(), index);
  const TokenFile& file = files_[end - ends_.begin()];
  const auto [tokens, prompt] = file.example(index - (*end - file.examples()));
  return {&file, tokens.begin, static_cast<int>(std::min<int64_t>(tokens.size() - 1, sequence_length_)),
          static_cast<int>(std::max<int64_t>(prompt - 1, 0))};
}

int ExampleSamples::length(int64_t position) { return sample_at(position).length; }

void ExampleSamples::fill(int64_t position, std::span<int32_t> inputs, std::span<int32_t> targets) {
  const Sample sample = sample_at(position);
  TL_ASSERT(std::ssize(inputs) >= sample.length && std::ssize(targets) >= sample.length);
  std::ranges::fill(inputs.subspan(sample.length), 0);
  std::ranges::fill(targets, -1);
  sample.file->read(sample.first, inputs.first(sample.length));
  sample.file->read(sample.first + 1 + sample.uncounted,
                    targets.first(sample.length).subspan(sample.uncounted));
}

}  // namespace tlcoord
