#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/arithmetic.h"

struct XXH3_state_s;

namespace tlcoord {

// XXH3, 64 bits. Stored in checkpoints, so it never changes.
uint64_t checksum(std::string_view bytes, uint64_t seed = 0);

// The same, of bytes that come in parts.
class RunningChecksum {
 public:
  RunningChecksum();
  void add(std::string_view bytes);
  uint64_t value() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

std::string to_hex(uint64_t value);  // 16 digits

// The parts of a file that `fingerprint` reads: all of it up to 16 MiB, else 256 evenly spread blocks.
std::vector<Range> fingerprint_blocks(int64_t size);

// Tells files apart in time that does not grow with their size.
uint64_t fingerprint(std::string_view bytes, uint64_t seed = 0);

// SplitMix64's finaliser: turns a counter into a random-looking word. Initial weights and the order of
// samples rest on it, so it never changes.
constexpr uint64_t scramble(uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

// `words` × 64 bits from the kernel's generator, in hex. Fit for secrets.
std::string random_hex(int words);

}  // namespace tlcoord
