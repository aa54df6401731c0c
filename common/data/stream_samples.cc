#include "common/data/stream_samples.h"

#include <algorithm>

#include "common/base/hash.h"

namespace tlcoord {

StreamSamples::StreamSamples(std::vector<TokenFile> files, int sequence_length,
                             std::optional<int32_t> document_end)
    : files_(std::move(files)), sequence_length_(sequence_length), document_end_(document_end) {
  TL_ASSERT(!files_.empty());
  int64_t end = 0;
  for (const TokenFile& file : files_) ends_.push_back(end += file.size());
}

uint64_t StreamSamples::fingerprint() const {
  uint64_t hash = 0;
  for (const TokenFile& file : files_) hash = file.fingerprint(hash);
  return document_end_ ? scramble(hash + *document_end_ + 1) : hash;
}

TokenSample StreamSamples::read(int64_t index) const {
  TokenSample sample{.inputs = std::vector<int32_t>(sequence_length_ + 1), .lengths = {0}};
  read_stream(index * sequence_length_, sample.inputs);
  sample.targets.assign(sample.inputs.begin() + 1, sample.inputs.end());
  sample.inputs.pop_back();
  for (int at = 0; at < sequence_length_; ++at) {
    ++sample.lengths.back();
    if (sample.inputs[at] != document_end_) continue;
    sample.targets[at] = -1;  // one document says nothing of how the next begins
    if (at + 1 < sequence_length_) sample.lengths.push_back(0);
  }
  return sample;
}

void StreamSamples::read_stream(int64_t first, std::span<int32_t> out) const {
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
