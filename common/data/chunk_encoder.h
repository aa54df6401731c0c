#pragma once

#include "common/data/chat_encoder.h"
#include "common/data/data_files.h"
#include "common/data/json_lines.h"
#include "common/data/token_formats.h"
#include "common/tokenizer/tokenizer.h"

namespace tlcoord {

// A tokenizer, or `bytes` for a null `file`. Not for two threads at once.
class TextEncoder {
 public:
  explicit TextEncoder(const TokenizerFile* file);

  // Each appends to `tokens`.
  // The start of a document or prompt, after the tokenizer's leading tokens, such as BOS. A text that spells
  // those out, as a chat template's does, does not get them twice.
  void begin(std::string_view text, std::vector<int32_t>& tokens);
  void encode(std::string_view text, std::vector<int32_t>& tokens, bool is_first_part);
  // The end token, unless the tokens from `first` on end with it already. White space after it is dropped.
  void end(size_t first, std::vector<int32_t>& tokens) const;

  bool is_bytes() const { return file_ == nullptr; }

 private:
  const TokenizerFile* file_;
  std::optional<Tokenizer> tokenizer_;
};

// Refuses data that has both documents and examples.
class SampleKinds {
 public:
  enum Kind { kDocument, kExample };

  void note(Kind kind, const std::string& place);
  void note(const SampleKinds& later);

 private:
  std::array<std::string, 2> first_places_;
};

struct EncodedChunk {
  std::vector<int32_t> tokens;
  std::vector<CountedSpan> spans;
  std::vector<int64_t> example_ends;   // in `spans`
  std::optional<int32_t> end_of_turn;  // if it has a chat
  SampleKinds kinds;
};

// `on_chat` is called after each chat, since a chunk of those can take minutes.
EncodedChunk encode_chunk(const DataFile& file, TextChunk chunk, TextEncoder& encoder, ChatEncoder& chats,
                          const std::function<void()>& on_chat = {});

}  // namespace tlcoord
