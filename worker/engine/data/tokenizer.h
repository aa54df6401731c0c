#pragma once

#include <bitset>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "worker/engine/data/tokenizer_file.h"

namespace tlcoord {

// GPT-2's byte-level BPE. Not for two threads at once: it remembers recent words.
class Tokenizer {
 public:
  explicit Tokenizer(TokenizerFile file);
  ~Tokenizer();

  const TokenizerFile& file() const { return file_; }

  // Appends the tokens of valid UTF-8 `text`.
  void encode(std::string_view text, std::vector<int32_t>& tokens);

  // The first place at or after `least` where `text` can be cut without changing its tokens, or its size.
  size_t find_cut(std::string_view text, size_t least) const;

 private:
  class WordPattern;

  const AddedToken* added_token_at(std::string_view text, bool normalized) const;
  void encode_around_added(std::string_view text, bool normalized, std::vector<int32_t>& tokens);
  void encode_words(std::string_view text, std::vector<int32_t>& tokens);
  std::vector<int32_t> encode_word(std::string_view word) const;

  TokenizerFile file_;
  std::bitset<256> added_first_bytes_;
  std::unique_ptr<WordPattern> pattern_;
  std::unordered_map<std::string, std::vector<int32_t>> recent_words_;
};

}  // namespace tlcoord
