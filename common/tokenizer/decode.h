#pragma once

#include <span>

#include "common/tokenizer/tokenizer_file.h"

namespace tlcoord {

// Valid UTF-8, as the tokenizers library's decode() gives it: special tokens and ids without a token are left
// out, and broken characters become U+FFFD. The file's decoding must be supported.
std::string decode(const TokenizerFile& file, std::span<const int32_t> tokens);

// The same for tokens that follow others, so that a space at their start stays.
std::string decode_continuation(const TokenizerFile& file, std::span<const int32_t> tokens);

// Null for a token of the ordinary vocabulary.
const AddedToken* find_added_token(const TokenizerFile& file, int32_t id);
bool is_special_token(const TokenizerFile& file, int32_t id);
// Of any token, special ones too. Where the file's decoding is not supported, its spelling.
std::string text_of_token(const TokenizerFile& file, int32_t id);

}  // namespace tlcoord
