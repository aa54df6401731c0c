#pragma once

#include "common/base/hash.h"
#include "tests/contract/trainee.h"

namespace tlcoord::test {

// Each sample has `per_sample` sequences. Most are short, and about half of their tokens count.
class UnevenSamples final : public SampleSource {
 public:
  UnevenSamples(int longest, int per_sample, bool is_padded)
      : longest_(longest), per_sample_(per_sample), is_padded_(is_padded) {}

  int64_t count() const override { return 1000; }
  uint64_t fingerprint() const override { return 0; }
  bool lengths_vary() const override { return !is_padded_; }
  int64_t tokens(int64_t index) const override { return std::ssize(read(index).inputs); }
  TokenSample read(int64_t index) const override {
    TokenSample sample;
    for (int64_t sequence = index * per_sample_; sequence < (index + 1) * per_sample_; ++sequence) {
      const auto length = static_cast<int>(1 + scramble(sequence) % (sequence % 8 == 0 ? longest_ : 32));
      sample.lengths.push_back(is_padded_ ? longest_ : length);
      for (int at = 0; at < sample.lengths.back(); ++at) {
        const uint64_t draw = scramble(sequence * 1000 + at);
        const bool counts = at < length && (at == length - 1 || (draw >> 40U) % 2 == 0);
        sample.inputs.push_back(static_cast<int32_t>(draw % 256));
        sample.targets.push_back(counts ? static_cast<int32_t>(draw / 256 % 256) : kIgnoredTarget);
      }
    }
    return sample;
  }

 private:
  int longest_;
  int per_sample_;
  bool is_padded_;
};

}  // namespace tlcoord::test
