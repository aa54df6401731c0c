#pragma once

#include <array>

#include "common/base/files.h"

// The headers of token files: llm.c's, Megatron's and our own.
namespace tlcoord {

// Counted in tokens from the file's first. An example begins where the one before it ends.
struct ExampleEnds {
  int64_t prompt = 0;
  int64_t completion = 0;
};

// Tokens that count, and where the sequence that holds them begins. A sequence ends with its last span.
struct CountedSpan {
  int64_t sequence = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// Ends a file of version 2, which is one with chats. Its tokens are followed by the CountedSpans, and then by
// an int64 for each example: the number of spans up to its end.
struct ChatFooter {
  int64_t spans = 0;  // 0 in any other file
  uint64_t template_checksum = 0;
  int32_t end_of_turn = 0;
  int32_t loss_on = 0;  // a v1::LossOn
};

// Where a file's little-endian ids lie. They run to its end, or to the tables that close it.
struct TokenLayout {
  int64_t header_bytes = 0;
  int token_bytes = 1;
  int64_t examples = 0;
  ChatFooter chats;

  bool has_chats() const { return chats.spans > 0; }
  int64_t table_bytes() const;
};

inline constexpr uint32_t kVersionWithChats = 2;

// What `tlcoord tokenize` writes first.
struct PreparedHeader {
  std::array<char, 8> magic = {'T', 'L', 'T', 'O', 'K', 'E', 'N', '\0'};
  uint32_t version = 1;
  uint32_t token_bytes = 1;
  int64_t tokens = 0;
  int64_t examples = 0;
  uint64_t tokenizer_checksum = 0;  // of tokenizer.json; 0 for `bytes`
};

bool has_prepared_header(std::string_view start);
bool has_llmc_header(std::string_view start);
bool has_megatron_index(const fs::path& either_file);

// Each checks the header against the size of the file's `bytes`.
PreparedHeader read_prepared_header(const fs::path& path, std::string_view bytes);
TokenLayout read_prepared_layout(const fs::path& path, std::string_view bytes);
TokenLayout read_llmc_header(const fs::path& path, std::string_view bytes);
TokenLayout read_megatron_index(const fs::path& bin, std::string_view bytes);

}  // namespace tlcoord
