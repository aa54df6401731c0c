#pragma once

#include <map>
#include <optional>

#include "common/tokenizer/components.h"

namespace tlcoord {

using TokenizerTexts = std::map<std::string, std::string>;  // content by file name

// The files beside a tokenizer.json, read as Transformers' AutoTokenizer reads them. They can add tokens, and
// they name the end token and the class that Transformers uses.
class Companions {
 public:
  Companions(const fs::path& folder, const TokenizerTexts& files, const Json& model_config);

  // The added and special tokens that they list, each in the form of an entry of tokenizer.json's
  // `added_tokens`, in the order that Transformers adds them. Special tokens have no `id`.
  std::vector<Json> tokens() const;
  // Whether they override the options that tokenizer.json gives its added tokens.
  bool override_options() const { return config_.contains("added_tokens_decoder"); }
  std::optional<std::string> end_token() const;

  // LlamaTokenizer ignores what tokenizer.json says of space marks. Nothing for any other class.
  std::optional<TextRules::Prefix> llama_prefix() const;

 private:
  Json config_;
  Json added_;  // added_tokens.json
  bool is_llama_class_;
};

}  // namespace tlcoord
