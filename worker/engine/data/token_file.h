#pragma once

#include <span>

#include "common/base/files.h"

namespace tlcoord {

// A mapped array of tokens: a user's token file, a text read as bytes, or a cache of a tokenised text.
class TokenFile {
 public:
  // `source` is the user's file that errors name. Every id must be below `vocabulary`.
  TokenFile(MappedFile file, int64_t header_bytes, int token_bytes, fs::path source, int vocabulary);

  int64_t size() const { return std::ssize(bytes_) / token_bytes_; }
  void read(int64_t first, std::span<int32_t> out) const;

  // Checks the ids in the blocks that it reads, so a wrong format shows before step 1.
  uint64_t fingerprint(uint64_t seed) const;

  void release_pages() const { file_.release_pages(); }

 private:
  MappedFile file_;
  std::string_view bytes_;
  int token_bytes_;
  fs::path source_;
  int vocabulary_;
};

}  // namespace tlcoord
