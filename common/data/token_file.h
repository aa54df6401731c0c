#pragma once

#include <span>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/data/checked_file.h"
#include "common/data/token_formats.h"

namespace tlcoord {

// An array of tokens: a user's token file, a text read as bytes, or a cache of a tokenised text.
class TokenFile {
 public:
  // `source` is the user's file that errors name. Every id must be below `vocabulary`.
  TokenFile(CheckedFile file, const TokenLayout& layout, fs::path source, int vocabulary);

  int64_t size() const { return size_; }
  void read(int64_t first, std::span<int32_t> out) const;

  // None in a file of running text.
  int64_t examples() const { return layout_.examples; }
  // One span for a prompt with its completion, and one for each counted turn of a chat.
  std::vector<CountedSpan> example(int64_t index) const;

  // Of all ids up to 16 Mi of them, and else of a sample.
  uint64_t fingerprint(uint64_t seed) const;

 private:
  template <typename Entry>
  Entry entry(int64_t table_offset, int64_t index) const;
  std::vector<CountedSpan> read_spans(int64_t index) const;

  CheckedFile file_;
  TokenLayout layout_;
  int64_t size_;
  fs::path source_;
  int vocabulary_;
};

// How many ids a file of `bytes` has.
int64_t count_tokens(int64_t bytes, const TokenLayout& layout, const fs::path& source);

// Widens ids of `token_bytes` each, and refuses any that is not below `vocabulary`. `first` is their place.
void unpack_tokens(std::string_view bytes, int token_bytes, int vocabulary, const fs::path& source,
                   int64_t first, std::span<int32_t> out);

}  // namespace tlcoord
