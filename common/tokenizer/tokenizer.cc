#include "common/tokenizer/tokenizer.h"

namespace tlcoord {
namespace {

constexpr size_t kMaxRecentWords = 1 << 17;
constexpr size_t kLongestRecentWord = 64;

}  // namespace

Tokenizer::Tokenizer(const TokenizerFile& file) : file_(file) {
  for (const WordRule* rule : file.rules.word_rules) patterns_.emplace_back(*rule);
}

void Tokenizer::encode_part(std::string_view part, bool is_first, std::vector<int32_t>& tokens) {
  file_.raw_added.split(part, tokens, [&](std::string_view raw, bool starts_part) {
    const Place place = !starts_part ? Place::kAfterAddedToken : is_first ? Place::kStart : Place::kAfterCut;
    bool begins = place != Place::kAfterCut;
    if (const auto marks = file_.rules.marks_after_added_tokens; marks && place == Place::kAfterAddedToken)
      begins = *marks && !raw.starts_with(' ') && !raw.starts_with(kSpaceMark);
    const std::string normalised = file_.rules.normalise(raw, begins);
    file_.normalised_added.split(normalised, tokens, [&](std::string_view plain, bool starts_raw) {
      if (file_.rules.is_byte_level) return encode_by_patterns(plain, 0, tokens);
      encode_with_marks(plain, starts_raw ? place : Place::kAfterAddedToken, tokens);
    });
  });
}

void Tokenizer::encode_by_patterns(std::string_view text, size_t pattern, std::vector<int32_t>& tokens) {
  if (pattern == patterns_.size()) return encode_word(text, tokens);
  while (!text.empty()) {
    const std::string_view word = patterns_[pattern].first_word(text);
    encode_by_patterns(word, pattern + 1, tokens);
    text.remove_prefix(word.size());
  }
}

// To the library, all of `text` is often one word. Cutting it where no merge could cross gives the same
// tokens, from words that recur.
void Tokenizer::encode_with_marks(std::string_view text, Place place, std::vector<int32_t>& tokens) {
  const auto& metaspace = file_.rules.metaspace;
  std::string marked;
  if (metaspace) {
    marked = replace_all(text, " ", kSpaceMark);
    bool gets_prefix = place == Place::kStart && metaspace->prefix != TextRules::Prefix::kNever;
    if (place == Place::kAfterAddedToken)
      gets_prefix =
          file_.rules.marks_after_added_tokens.value_or(metaspace->prefix == TextRules::Prefix::kAlways);
    if (gets_prefix && !marked.starts_with(kSpaceMark)) marked.insert(0, kSpaceMark);
    text = marked;
  }
  size_t word_begin = 0;
  for (size_t at = 1; at < text.size(); ++at) {
    const bool is_mark = text[at] == kSpaceMark[0] && text.substr(at).starts_with(kSpaceMark);
    if (!is_mark && text[at] != '\n') continue;
    if ((is_mark && metaspace && metaspace->splits) ||
        !file_.vocabulary.may_join(last_character(text.substr(0, at)), first_character(text.substr(at)))) {
      encode_word(text.substr(word_begin, at - word_begin), tokens);
      word_begin = at;
    }
  }
  encode_word(text.substr(word_begin), tokens);
}

void Tokenizer::encode_word(std::string_view word, std::vector<int32_t>& tokens) {
  const auto append = [&](const std::vector<int32_t>& ids) {
    tokens.insert(tokens.end(), ids.begin(), ids.end());
  };
  if (word.size() > kLongestRecentWord) return append(file_.vocabulary.encode(word, file_.path));
  std::string key(word);
  auto entry = recent_words_.find(key);
  if (entry == recent_words_.end()) {
    if (recent_words_.size() == kMaxRecentWords) recent_words_.clear();
    entry = recent_words_.emplace(std::move(key), file_.vocabulary.encode(word, file_.path)).first;
  }
  append(entry->second);
}

}  // namespace tlcoord
