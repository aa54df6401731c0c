#pragma once

#include <optional>
#include <vector>

#include "common/base/files.h"
#include "common/base/json.h"
#include "common/tokenizer/word_pattern.h"

// The parts of a tokenizer.json around its vocabulary. What would change the tokens and is not known here is
// refused by name.
namespace tlcoord {

// SentencePiece's stand-in for a space.
inline constexpr std::string_view kSpaceMark = "\u2581";

// What the normalizer and the pre-tokenizer do. Those of one kind of vocabulary are refused with the other.
struct TextRules {
  enum class Prefix { kNever, kFirst, kAlways };
  struct Metaspace {
    Prefix prefix = Prefix::kAlways;
    bool splits = true;
  };

  bool is_byte_level = false;
  bool composes = false;  // NFC
  std::vector<const WordRule*> word_rules;

  // With byte fallback.
  bool prepends_mark = false;
  bool marks_spaces = false;
  std::optional<Metaspace> metaspace;
  // If set, it alone says whether text after an added token gets a space mark, unless it starts with a space.
  std::optional<bool> marks_after_added_tokens;

  // `begins` is false for the rest of a text that was cut.
  std::string normalise(std::string_view text, bool begins) const;
};

// The tokens that the post-processor puts around a text.
struct Template {
  std::vector<int32_t> leading;
  std::vector<int32_t> trailing;
};

enum class Decoding { kUnsupported, kByteLevel, kByteFallback, kByteFallbackLessFirstSpace };

class Components {
 public:
  Components(const fs::path& path, const Json& json) : path_(path), json_(json) {}

  TextRules text_rules() const;
  Template read_template() const;
  Decoding decoding() const;

  int32_t checked_id(const Json& id) const;
  void require_unset(const Json& object, std::string_view where, const char* key) const;
  [[noreturn]] void refuse(std::string_view problem) const;
  [[noreturn]] void unsupported(std::string_view what, const Json& value) const;

 private:
  void require(const Json& object, std::string_view where, const char* key, const Json& expected) const;
  void add_normalizer(const Json& step, TextRules& rules) const;
  void add_splitter(const Json& step, TextRules& rules) const;
  TextRules::Metaspace read_metaspace(const Json& step) const;

  const fs::path& path_;
  const Json& json_;
};

// For a message.
std::string excerpt(const Json& value);

}  // namespace tlcoord
