#pragma once

#include "common/data/data_files.h"
#include "common/data/token_formats.h"
#include "common/tokenizer/tokenizer_file.h"

namespace tlcoord {

struct ChatSetup;

struct Tokenising {
  std::vector<DataFile> texts;
  const TokenizerFile* tokenizer = nullptr;  // null: `bytes`
  int threads = 1;
  // Called by one thread at a time, with the bytes of the files done. It may throw to stop the work.
  std::function<void(int64_t bytes, const PreparedHeader& so_far)> on_progress;
  const ChatSetup* chat = nullptr;  // null: chats are refused
};

// Appends a header, the texts' tokens and their examples' tables to `out`. Memory use grows with the threads,
// and not with the texts; neither the result nor the first error depends on the threads.
PreparedHeader write_prepared(const Tokenising& work, File& out);

}  // namespace tlcoord
