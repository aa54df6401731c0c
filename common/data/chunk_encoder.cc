#include "common/data/chunk_encoder.h"

#include "common/base/text.h"
#include "common/data/rows.h"
#include "common/tokenizer/decode.h"

namespace tlcoord {
namespace {

void encode_text(const fs::path& path, const TextChunk& chunk, TextEncoder& encoder, EncodedChunk& out) {
  if (const size_t bad = encoder.is_bytes() ? std::string::npos : find_invalid_utf8(chunk.text);
      bad != std::string::npos) {
    throw InputError("{}:{}: this is not UTF-8 (at byte {}); convert the file, for example with iconv",
                     path.string(), chunk.first_line - 1 + line_at(chunk.text, bad), chunk.offset + bad);
  }
  out.kinds.note(SampleKinds::kDocument, path);
  if (chunk.is_first) {
    encoder.begin(chunk.text, out.tokens);
  } else {
    encoder.encode(chunk.text, out.tokens, false);
  }
  if (chunk.is_last) encoder.end(0, out.tokens);
}

void encode_example(const JsonLine& row, TextEncoder& encoder, EncodedChunk& out) {
  const int64_t begin = std::ssize(out.tokens);
  encoder.begin(row.text("prompt"), out.tokens);
  const int64_t prompt_end = std::ssize(out.tokens);
  if (row.text("prompt").empty()) {
    out.tokens.resize(begin);  // the completion is the text's start, and may spell the leading tokens out
    encoder.begin(row.text("completion"), out.tokens);
  } else {
    encoder.encode(row.text("completion"), out.tokens, false);
  }
  encoder.end(prompt_end, out.tokens);
  // An example's first token is only an input.
  if (std::ssize(out.tokens) <= std::max(prompt_end, begin + 1))
    row.refuse("this example has no token to predict; give it a longer completion, or remove it");
  out.spans.push_back({begin, prompt_end, std::ssize(out.tokens)});
}

RowKind encode_row(const JsonLine& row, TextEncoder& encoder, ChatEncoder& chats, EncodedChunk& out) {
  const RowKind kind = kind_of(row);
  out.kinds.note(kind == RowKind::kDocument ? SampleKinds::kDocument : SampleKinds::kExample, row.place());
  if (kind == RowKind::kDocument) {
    const size_t begin = out.tokens.size();
    encoder.begin(row.text("text"), out.tokens);
    encoder.end(begin, out.tokens);
    return kind;
  }
  if (kind == RowKind::kChat) {
    chats.encode(row, out.tokens, out.spans);
    out.end_of_turn = chats.end_of_turn();
  } else {
    encode_example(row, encoder, out);
  }
  out.example_ends.push_back(std::ssize(out.spans));
  return kind;
}

}  // namespace

TextEncoder::TextEncoder(const TokenizerFile* file) : file_(file) {
  if (file != nullptr) tokenizer_.emplace(*file);
}

void TextEncoder::begin(std::string_view text, std::vector<int32_t>& tokens) {
  const int64_t first = std::ssize(tokens);
  encode(text, tokens, true);
  if (file_ == nullptr) return;
  const std::vector<int32_t>& leading = file_->leading;
  if (std::mismatch(leading.begin(), leading.end(), tokens.begin() + first, tokens.end()).first !=
      leading.end())
    tokens.insert(tokens.begin() + first, leading.begin(), leading.end());
}

void TextEncoder::encode(std::string_view text, std::vector<int32_t>& tokens, bool is_first_part) {
  if (tokenizer_) return tokenizer_->encode_part(text, is_first_part, tokens);
  for (const uint8_t byte : text) tokens.push_back(byte);
}

void TextEncoder::end(size_t first, std::vector<int32_t>& tokens) const {
  if (file_ == nullptr) return;
  const auto is_blank = [&](int32_t token) {
    if (file_->decoding == Decoding::kUnsupported) return false;
    const std::string text = decode_continuation(*file_, {&token, 1});
    return !text.empty() && trim(text).empty();
  };
  size_t end = tokens.size();
  while (end > first && is_blank(tokens[end - 1])) --end;
  if (end > first && tokens[end - 1] == file_->required_end_token()) return tokens.resize(end);
  tokens.push_back(file_->required_end_token());
}

void SampleKinds::note(Kind kind, const std::string& place) {
  if (first_places_[kind].empty()) first_places_[kind] = place;
  if (first_places_[kDocument].empty() || first_places_[kExample].empty()) return;
  throw InputError(
      "{} has an example or a chat, but {} has running text; the two cannot be mixed, so give the text "
      "as completions of an empty prompt, or give each entry of data.train a weight",
      first_places_[kExample], first_places_[kDocument]);
}

void SampleKinds::note(const SampleKinds& later) {
  for (const Kind kind : {kDocument, kExample}) {
    if (!later.first_places_[kind].empty()) note(kind, later.first_places_[kind]);
  }
}

EncodedChunk encode_chunk(const DataFile& file, TextChunk chunk, TextEncoder& encoder, ChatEncoder& chats,
                          const std::function<void()>& on_chat) {
  EncodedChunk out;
  if (file.format == FileFormat::kText) {
    encode_text(file.path, chunk, encoder, out);
  } else {
    for (JsonLines lines(file, std::move(chunk)); lines.advance();) {
      const RowKind kind = encode_row(lines.parse(), encoder, chats, out);
      if (kind == RowKind::kChat && on_chat) on_chat();
    }
  }
  return out;
}

}  // namespace tlcoord
