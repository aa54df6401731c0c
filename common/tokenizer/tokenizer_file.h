#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/tokenizer/added_tokens.h"
#include "common/tokenizer/companions.h"
#include "common/tokenizer/vocabulary.h"

namespace tlcoord {

// What a tokenizer.json and the files beside it say.
struct TokenizerFile {
  fs::path path;
  TextRules rules;
  Vocabulary vocabulary;
  AddedTokens raw_added;
  AddedTokens normalised_added;  // matched in what the others leave, once that is normalised
  std::vector<int32_t> leading;  // before each document and prompt
  std::optional<int32_t> end_token;

  Decoding decoding = Decoding::kUnsupported;
  std::unordered_map<int32_t, std::string> spellings;  // empty for a special token
  int32_t largest_id = 0;

  uint64_t json_checksum = 0;  // of tokenizer.json
  uint64_t checksum = 0;       // of all that the tokens depend on

  int32_t required_end_token() const;
};

// tokenizer.json and the files beside it that can change its tokens.
TokenizerTexts read_tokenizer_files(const fs::path& path);

// Refuses by name any component that would change the tokens and that we lack. `model_config` is the
// last place where the end token is looked for.
TokenizerFile parse_tokenizer(const fs::path& path, const TokenizerTexts& files,
                              const std::string& model_config);

}  // namespace tlcoord
