#include "worker/engine/data/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>

namespace tlcoord {
namespace {

constexpr size_t kMaxRecentWords = 1 << 18;
constexpr size_t kLongestRecentWord = 64;

// Unicode's White_Space, spelt out because PCRE2's \s also takes U+180E.
constexpr std::string_view kSpace = R"(\t-\r\x{85}\p{Z})";

bool is_ascii_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

bool ends_in_space(std::string_view text) {
  size_t begin = text.size() - 1;
  while (begin > 0 && text.size() - begin < 4 && (text[begin] & 0xC0) == 0x80) --begin;
  int32_t c = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(&text[begin]), static_cast<int64_t>(text.size() - begin),
                   &c);
  return is_ascii_space(text.back()) || c == 0x85 || (c > 0 && utf8proc_category_string(c)[0] == 'Z');
}

}  // namespace

// Finds the words within which merges apply.
class Tokenizer::WordPattern {
 public:
  WordPattern() {
    const std::string pattern = fmt::format(
        R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^{0}\p{{L}}\p{{N}}]+|[{0}]+(?![^{0}])|[{0}]+)",
        kSpace);
    int error = 0;
    PCRE2_SIZE error_offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.c_str()), pattern.size(),
                              PCRE2_UTF | PCRE2_ANCHORED, &error, &error_offset, nullptr));
    TL_ASSERT(code_ != nullptr);
    pcre2_jit_compile(code_.get(),
                      PCRE2_JIT_COMPLETE);  // where there is no JIT, the interpreter gives the same matches
    match_.reset(pcre2_match_data_create_from_pattern(code_.get(), nullptr));
  }

  size_t first_word_length(std::string_view text) {
    const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0,
                                   PCRE2_NO_UTF_CHECK, match_.get(), nullptr);
    if (status < 1) throw InputError("the tokenizer's pattern failed with PCRE2 error {}", status);
    return pcre2_get_ovector_pointer(match_.get())[1];
  }

 private:
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code_{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match_{nullptr, pcre2_match_data_free};
};

Tokenizer::Tokenizer(TokenizerFile file) : file_(std::move(file)), pattern_(std::make_unique<WordPattern>()) {
  std::stable_sort(file_.added.begin(), file_.added.end(),
                   [](const AddedToken& a, const AddedToken& b) { return a.text.size() > b.text.size(); });
  for (const AddedToken& token : file_.added) added_first_bytes_.set(static_cast<uint8_t>(token.text[0]));
}

Tokenizer::~Tokenizer() = default;

void Tokenizer::encode(std::string_view text, std::vector<int32_t>& tokens) {
  encode_around_added(text, false, tokens);
}

void Tokenizer::encode_around_added(std::string_view text, bool normalized, std::vector<int32_t>& tokens) {
  const auto encode_between = [&](std::string_view part) {
    normalized ? encode_words(part, tokens) : encode_around_added(part, true, tokens);
  };
  size_t plain_begin = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* added = added_token_at(text.substr(at), normalized);
    if (added == nullptr) {
      ++at;
      continue;
    }
    encode_between(text.substr(plain_begin, at - plain_begin));
    tokens.push_back(added->id);
    plain_begin = at += added->text.size();
  }
  encode_between(text.substr(plain_begin));
}

// No word runs from something else into white space, so a cut there is safe unless an added token spans it.
size_t Tokenizer::find_cut(std::string_view text, size_t least) const {
  for (size_t cut = std::max<size_t>(least, 1); cut < text.size(); ++cut) {
    if (!is_ascii_space(text[cut]) || ends_in_space(text.substr(0, cut))) continue;
    const auto spans_cut = [&](const AddedToken& token) {
      const size_t reach = token.text.size() - 1;
      return text.substr(cut - std::min(cut, reach), std::min(cut, reach) + reach).find(token.text) !=
             std::string_view::npos;
    };
    if (std::none_of(file_.added.begin(), file_.added.end(), spans_cut)) return cut;
  }
  return text.size();
}

const AddedToken* Tokenizer::added_token_at(std::string_view text, bool normalized) const {
  if (!added_first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  for (const AddedToken& token : file_.added) {
    if (token.is_normalized == normalized && text.starts_with(token.text)) return &token;
  }
  return nullptr;
}

void Tokenizer::encode_words(std::string_view text, std::vector<int32_t>& tokens) {
  const auto append = [&](const std::vector<int32_t>& ids) {
    tokens.insert(tokens.end(), ids.begin(), ids.end());
  };
  while (!text.empty()) {
    const std::string_view word = text.substr(0, pattern_->first_word_length(text));
    text.remove_prefix(word.size());
    if (word.size() > kLongestRecentWord) {
      append(encode_word(word));
      continue;
    }
    if (recent_words_.size() == kMaxRecentWords) recent_words_.clear();
    const auto [entry, is_new] = recent_words_.try_emplace(std::string(word));
    if (is_new) entry->second = encode_word(word);
    append(entry->second);
  }
}

std::vector<int32_t> Tokenizer::encode_word(std::string_view word) const {
  std::vector<int32_t> ids;
  for (const uint8_t byte : word) {
    if (file_.byte_ids[byte] < 0) {
      throw InputError(
          "{}: the vocabulary has no token for byte {:#04x}, which the text holds; train the tokenizer with "
          "the whole byte alphabet",
          file_.path.string(), byte);
    }
    ids.push_back(file_.byte_ids[byte]);
  }
  file_.merges.apply(ids);
  return ids;
}

}  // namespace tlcoord
