#pragma once

#include <cstdint>
#include <vector>

namespace tlcoord {

// One entry of a global batch. It is one or more sequences, which lie end to end and do not attend to each
// other.
struct TokenSample {
  std::vector<int32_t> inputs;
  std::vector<int32_t> targets;  // -1 where the token does not count
  std::vector<int32_t> lengths;  // of its sequences, each from 1 to the job's sequence length
};

// Samples by index, from 0 to count() - 1. The sources in sample_order.h go on past that, epoch after epoch.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual int64_t count() const = 0;  // in an epoch
  virtual uint64_t fingerprint() const = 0;
  virtual bool lengths_vary() const = 0;  // whether samples can differ in their number of tokens
  // The number of its inputs, without reading them.
  virtual int64_t tokens(int64_t index) const = 0;
  virtual TokenSample read(int64_t index) const = 0;
};

}  // namespace tlcoord
