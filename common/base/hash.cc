#include "common/base/hash.h"

#include <sys/random.h>
#include <xxhash.h>
#if __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // the same checksums, with the widest vectors that the processor has
#endif

#include "common/base/error.h"

namespace tlcoord {

uint64_t checksum(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

RunningChecksum::RunningChecksum() : state_(XXH3_createState(), XXH3_freeState) {
  XXH3_64bits_reset(state_.get());
}
void RunningChecksum::add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}
uint64_t RunningChecksum::value() const { return XXH3_64bits_digest(state_.get()); }

std::string to_hex(uint64_t value) { return fmt::format("{:016x}", value); }

std::vector<Range> fingerprint_blocks(int64_t size) {
  constexpr int64_t kBlockBytes = 64 << 10;
  constexpr int64_t kMaxBlocks = 256;
  const int64_t all = ceil_div(size, kBlockBytes);
  const int64_t taken = std::min(all, kMaxBlocks);
  std::vector<Range> blocks;
  for (int64_t i = 0; i < taken; ++i) {
    blocks.push_back(chunk(size, kBlockBytes, i * (all - 1) / std::max<int64_t>(taken - 1, 1)));
  }
  return blocks;
}

uint64_t fingerprint(std::string_view bytes, uint64_t seed) {
  uint64_t hash = scramble(seed ^ bytes.size());
  for (const Range block : fingerprint_blocks(std::ssize(bytes))) {
    hash = checksum(bytes.substr(block.begin, block.size()), hash);
  }
  return hash;
}

std::string random_hex(int words) {
  std::string hex;
  for (int i = 0; i < words; ++i) {
    uint64_t word = 0;
    if (getrandom(&word, sizeof word, 0) != sizeof word) throw Error("getrandom failed: {}", errno_text());
    hex += to_hex(word);
  }
  return hex;
}

}  // namespace tlcoord
