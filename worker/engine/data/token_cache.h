#pragma once

#include "worker/engine/data/token_file.h"
#include "worker/engine/data/tokenizer.h"

namespace tlcoord {

// The tokens of a text file and its end token, from `cache_folder` if they are there and current. Memory
// use does not grow with the text.
TokenFile open_tokenised(const fs::path& text, Tokenizer& tokenizer, const fs::path& cache_folder,
                         int vocabulary);

}  // namespace tlcoord
