#include "common/tokenizer/decode.h"

#include <algorithm>
#include <charconv>

#include "common/base/text.h"

namespace tlcoord {
namespace {

// A token with a character that spells no byte, as an added one may have, stands for itself.
std::string bytes_of_spelling(std::string_view token) {
  static const std::unordered_map<std::string_view, char> byte_of = [] {
    std::unordered_map<std::string_view, char> all;
    for (int byte = 0; byte < 256; ++byte) all[byte_spellings()[byte]] = static_cast<char>(byte);
    return all;
  }();
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const auto found = byte_of.find(first_character(rest).bytes);
    if (found == byte_of.end()) return std::string(token);
    bytes += found->second;
    rest.remove_prefix(found->first.size());
  }
  return bytes;
}

std::optional<char> fallback_byte(std::string_view token) {
  uint8_t byte = 0;
  const bool is_byte = token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
                       std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5];
  return is_byte ? std::optional(static_cast<char>(byte)) : std::nullopt;
}

std::string join_with_fallback(const std::vector<std::string_view>& tokens) {
  std::string text;
  std::string run;
  // One bad byte spoils all of its run.
  const auto finish_run = [&] {
    if (find_invalid_utf8(run) == std::string::npos) {
      text += run;
    } else {
      for (size_t i = 0; i < run.size(); ++i) text += kReplacementCharacter;
    }
    run.clear();
  };
  for (const std::string_view token : tokens) {
    if (const auto byte = fallback_byte(token)) {
      run += *byte;
    } else {
      finish_run();
      text += replace_all(token, kSpaceMark, " ");
    }
  }
  finish_run();
  return text;
}

}  // namespace

std::string decode_continuation(const TokenizerFile& file, std::span<const int32_t> tokens) {
  TL_ASSERT(file.decoding != Decoding::kUnsupported);
  std::vector<std::string_view> spellings;
  for (const int32_t id : tokens) {
    const auto found = file.spellings.find(id);
    if (found != file.spellings.end() && !found->second.empty()) spellings.push_back(found->second);
  }
  if (file.decoding == Decoding::kByteLevel) {
    std::string bytes;
    for (const std::string_view spelling : spellings) bytes += bytes_of_spelling(spelling);
    return repair_utf8(bytes);
  }
  return join_with_fallback(spellings);
}

std::string decode(const TokenizerFile& file, std::span<const int32_t> tokens) {
  std::string text = decode_continuation(file, tokens);
  if (file.decoding == Decoding::kByteFallbackLessFirstSpace && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

const AddedToken* find_added_token(const TokenizerFile& file, int32_t id) {
  for (const AddedTokens* added : {&file.raw_added, &file.normalised_added}) {
    const auto found = std::ranges::find(added->all(), id, &AddedToken::id);
    if (found != added->all().end()) return &*found;
  }
  return nullptr;
}

bool is_special_token(const TokenizerFile& file, int32_t id) {
  const auto found = file.spellings.find(id);
  return found != file.spellings.end() && found->second.empty();
}

std::string text_of_token(const TokenizerFile& file, int32_t id) {
  if (!file.spellings.contains(id)) return fmt::format("<token {}>", id);
  if (const AddedToken* added = is_special_token(file, id) ? find_added_token(file, id) : nullptr) {
    // Normalising may have put a space mark before it.
    return added->text.substr(added->text.starts_with(kSpaceMark) ? kSpaceMark.size() : 0);
  }
  return file.decoding == Decoding::kUnsupported ? file.spellings.at(id)
                                                 : decode_continuation(file, {&id, 1});
}

}  // namespace tlcoord
