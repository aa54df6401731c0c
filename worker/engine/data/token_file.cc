#include "worker/engine/data/token_file.h"

#include <cstring>
#include <vector>

#include "common/base/hash.h"

namespace tlcoord {

TokenFile::TokenFile(MappedFile file, int64_t header_bytes, int token_bytes, fs::path source, int vocabulary)
    : file_(std::move(file)),
      bytes_(file_.bytes().substr(header_bytes)),
      token_bytes_(token_bytes),
      source_(std::move(source)),
      vocabulary_(vocabulary) {
  if (bytes_.size() % token_bytes != 0) {
    throw InputError(
        "{} has {} bytes, which is not a whole number of uint{} tokens; check data.format, and that the file "
        "is complete",
        source_.string(), bytes_.size(), 8 * token_bytes);
  }
}

void TokenFile::read(int64_t first, std::span<int32_t> out) const {
  TL_ASSERT(first >= 0 && first + std::ssize(out) <= size());
  for (int32_t& token : out) {
    uint32_t id = 0;
    std::memcpy(&id, &bytes_[first * token_bytes_], token_bytes_);
    if (id >= static_cast<uint32_t>(vocabulary_)) {
      throw InputError(
          "{}: the token at offset {} has id {}, but the model's vocabulary has {}; check data.format, "
          "data.tokenizer and vocab_size",
          source_.string(), first, id, vocabulary_);
    }
    token = static_cast<int32_t>(id);
    ++first;
  }
}

uint64_t TokenFile::fingerprint(uint64_t seed) const {
  // Over ids and not bytes, so that the same tokens in another format are the same data.
  uint64_t hash = scramble(seed ^ size());
  std::vector<int32_t> ids;
  for (const Range block : fingerprint_blocks(size())) {
    ids.resize(block.size());
    read(block.begin, ids);
    hash = checksum(bytes_of(ids.data(), ids.size()), hash);
    release_pages();
  }
  return hash;
}

}  // namespace tlcoord
