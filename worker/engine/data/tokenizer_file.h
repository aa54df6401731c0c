#pragma once

#include <array>
#include <string>
#include <vector>

#include "common/weights/checkpoint.h"
#include "worker/engine/data/merges.h"

namespace tlcoord {

struct AddedToken {
  std::string text;
  int32_t id = 0;
  bool is_normalized = false;  // matched only in what the others leave
};

// What a byte-level BPE tokenizer.json says.
struct TokenizerFile {
  fs::path path;
  std::array<int32_t, 256> byte_ids{};  // -1 for a byte that the vocabulary lacks
  Merges merges;
  std::vector<AddedToken> added;
  int32_t end_token = 0;
  uint64_t fingerprint = 0;
};

// tokenizer.json and the files beside it that Transformers reads with it.
ModelFiles read_tokenizer_files(const fs::path& path);

// Refuses by name any component that would change the tokens and that we lack. `model_config` is the
// last place where the end token is looked for.
TokenizerFile parse_tokenizer(const fs::path& path, const ModelFiles& files, const std::string& model_config);

}  // namespace tlcoord
