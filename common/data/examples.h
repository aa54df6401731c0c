#pragma once

#include "common/data/samples.h"
#include "common/data/token_file.h"

namespace tlcoord {

// Chats, and prompts with completions. A sample is one example, and only its spans count. Each of its
// sequences is cut at its end to fit, and an example that would keep no counted token is left out.
class ExampleSamples final : public SampleSource {
 public:
  ExampleSamples(std::vector<TokenFile> files, int sequence_length);

  int64_t count() const override { return ends_.back() - left_out(); }
  uint64_t fingerprint() const override;

  int64_t tokens(int64_t index) const override;
  bool lengths_vary() const override { return true; }
  TokenSample read(int64_t index) const override;

  int64_t cut() const { return cut_; }
  int64_t left_out() const { return std::ssize(kept_before_); }
  int64_t longest() const { return longest_; }  // the sequence length that would cut none

 private:
  struct Example {
    const TokenFile* file;
    std::vector<CountedSpan> spans;  // cut to fit
  };

  void survey(const std::vector<CountedSpan>& spans, int64_t index);
  Example example_at(int64_t index) const;

  std::vector<TokenFile> files_;
  std::vector<int64_t> ends_;  // of each file's examples
  int sequence_length_;
  // For each example that is left out, how many before it are kept.
  std::vector<int64_t> kept_before_;

  uint64_t boundaries_hash_ = 0;
  int64_t cut_ = 0;
  int64_t longest_ = 0;
};

}  // namespace tlcoord
