#pragma once

#include <optional>

#include "common/data/samples.h"
#include "common/data/token_file.h"

namespace tlcoord {

// Files joined into one stream of tokens and cut into samples: sample i is tokens i×S to i×S + S.
class StreamSamples final : public SampleSource {
 public:
  // With a `document_end`, each document within a sample is a sequence of its own.
  StreamSamples(std::vector<TokenFile> files, int sequence_length, std::optional<int32_t> document_end);

  int64_t stream_tokens() const { return ends_.back(); }

  int64_t count() const override { return std::max<int64_t>(0, stream_tokens() - 1) / sequence_length_; }
  uint64_t fingerprint() const override;
  bool lengths_vary() const override { return false; }
  int64_t tokens(int64_t /*index*/) const override { return sequence_length_; }
  TokenSample read(int64_t index) const override;

 private:
  void read_stream(int64_t first, std::span<int32_t> out) const;

  std::vector<TokenFile> files_;
  std::vector<int64_t> ends_;  // of each file in the stream
  int sequence_length_;
  std::optional<int32_t> document_end_;
};

}  // namespace tlcoord
