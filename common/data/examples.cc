#include "common/data/examples.h"

#include <algorithm>

#include "common/base/hash.h"

namespace tlcoord {
namespace {

// A sequence has one token more than it has inputs, since its last token is only a target.
std::vector<CountedSpan> cut_to_fit(std::vector<CountedSpan> spans, int sequence_length) {
  for (CountedSpan& span : spans) span.end = std::min(span.end, span.sequence + sequence_length + 1);
  std::erase_if(spans, [](const CountedSpan& span) { return span.begin >= span.end; });
  return spans;
}

// The tokens of each sequence.
std::vector<Range> sequences_of(const std::vector<CountedSpan>& spans) {
  std::vector<Range> sequences;
  for (const CountedSpan& span : spans) {
    if (sequences.empty() || sequences.back().begin != span.sequence) sequences.push_back({span.sequence, 0});
    sequences.back().end = span.end;
  }
  return sequences;
}

}  // namespace

ExampleSamples::ExampleSamples(std::vector<TokenFile> files, int sequence_length)
    : files_(std::move(files)), sequence_length_(sequence_length) {
  int64_t end = 0;
  for (const TokenFile& file : files_) {
    for (int64_t i = 0; i < file.examples(); ++i) survey(file.example(i), end + i);
    ends_.push_back(end += file.examples());
  }
  TL_ASSERT(end > 0);
}

void ExampleSamples::survey(const std::vector<CountedSpan>& spans, int64_t index) {
  int64_t longest = 0;
  for (const CountedSpan& span : spans) {
    boundaries_hash_ =
        scramble(scramble(boundaries_hash_ + (span.begin - span.sequence)) + (span.end - span.sequence));
    longest = std::max(longest, span.end - span.sequence - 1);
  }
  if (spans.size() > 1) boundaries_hash_ = scramble(boundaries_hash_ + spans.size());
  longest_ = std::max(longest_, longest);
  if (longest <= sequence_length_) return;
  if (cut_to_fit(spans, sequence_length_).empty()) {
    kept_before_.push_back(index - left_out());
  } else {
    ++cut_;
  }
}

uint64_t ExampleSamples::fingerprint() const {
  uint64_t hash = boundaries_hash_ + left_out();
  for (const TokenFile& file : files_) hash = file.fingerprint(hash);
  return hash;
}

ExampleSamples::Example ExampleSamples::example_at(int64_t index) const {
  index += std::ranges::upper_bound(kept_before_, index) - kept_before_.begin();
  const auto end = std::upper_bound(ends_.begin(), ends_.end(), index);
  const TokenFile& file = files_[end - ends_.begin()];
  return {&file, cut_to_fit(file.example(index - (*end - file.examples())), sequence_length_)};
}

int64_t ExampleSamples::tokens(int64_t index) const {
  int64_t inputs = 0;
  for (const Range sequence : sequences_of(example_at(index).spans)) inputs += sequence.size() - 1;
  return inputs;
}

TokenSample ExampleSamples::read(int64_t index) const {
  const auto [file, spans] = example_at(index);
  TokenSample sample;
  auto span = spans.begin();
  for (const Range sequence : sequences_of(spans)) {
    std::vector<int32_t> tokens(sequence.size());
    file->read(sequence.begin, tokens);
    std::vector<int32_t> counted(tokens.size(), -1);
    for (; span != spans.end() && span->sequence == sequence.begin; ++span) {
      const int64_t first = span->begin - sequence.begin;
      std::copy_n(tokens.begin() + first, span->end - span->begin, counted.begin() + first);
    }
    sample.inputs.insert(sample.inputs.end(), tokens.begin(), tokens.end() - 1);
    sample.targets.insert(sample.targets.end(), counted.begin() + 1, counted.end());
    sample.lengths.push_back(static_cast<int32_t>(sequence.size() - 1));
  }
  return sample;
}

}  // namespace tlcoord
