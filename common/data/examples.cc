#include "common/data/examples.h"

#include <algorithm>

#include "common/base/hash.h"

namespace tlcoord {

ExampleSamples::ExampleSamples(std::vector<TokenFile> files, int sequence_length)
    : files_(std::move(files)), sequence_length_(sequence_length) {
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

ExampleSamples::Place ExampleSamples::place_of(int64_t index) const {
  index += std::ranges::upper_bound(kept_before_, index) - kept_before_.begin();
  const auto end = std::upper_bound(ends_.begin(), ends_.end(), index);
  const TokenFile& file = files_[end - ends_.begin()];
  const auto [tokens, prompt] = file.example(index - (*end - file.examples()));
  return {&file, tokens.begin, static_cast<int>(std::min<int64_t>(tokens.size() - 1, sequence_length_)),
          static_cast<int>(std::max<int64_t>(prompt - 1, 0))};
}

TokenSample ExampleSamples::read(int64_t index) const {
  const Place place = place_of(index);
  TokenSample sample{
      std::vector<int32_t>(place.length), std::vector<int32_t>(place.length, -1), {place.length}};
  place.file->read(place.first, sample.inputs);
  place.file->read(place.first + 1 + place.uncounted, std::span(sample.targets).subspan(place.uncounted));
  return sample;
}

}  // namespace tlcoord
