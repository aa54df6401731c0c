#pragma once

#include <optional>
#include <span>
#include <vector>

#include "common/data/token_file.h"

namespace tlcoord {

// An endless sequence of training examples, by position.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual int64_t count() const = 0;  // in an epoch
  virtual uint64_t fingerprint() const = 0;
  // The inputs of that sample, from 1 to the sequence length.
  virtual int length(int64_t position) = 0;
  virtual bool lengths_vary() const = 0;
  // The spans are at least that long. Past the sample's end, inputs are 0. Targets that do not count are -1.
  virtual void fill(int64_t position, std::span<int32_t> inputs, std::span<int32_t> targets) = 0;
};

// The sample at `position` of an endless run of epochs, each a permutation that depends on the seed and
// the epoch alone. It needs no table, so memory does not grow with the corpus.
int64_t shuffled_index(int64_t position, int64_t count, int64_t seed);

// Files joined into one stream of tokens and cut into samples: sample i is tokens i×S to i×S + S.
class StreamSamples final : public SampleSource {
 public:
  StreamSamples(std::vector<TokenFile> files, int sequence_length, std::optional<int64_t> shuffle_seed);

  int64_t tokens() const { return ends_.back(); }
  int64_t count() const override { return std::max<int64_t>(0, tokens() - 1) / sequence_length_; }
  uint64_t fingerprint() const override;

  int length(int64_t /*position*/) override { return sequence_length_; }
  bool lengths_vary() const override { return false; }
  void fill(int64_t position, std::span<int32_t> inputs, std::span<int32_t> targets) override;

 private:
  void read(int64_t first, std::span<int32_t> out) const;

  std::vector<TokenFile> files_;
  std::vector<int64_t> ends_;  // of each file in the stream
  int sequence_length_;
  std::optional<int64_t> shuffle_seed_;
};

}  // namespace tlcoord
