#include "common/base/text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <numeric>
#include "common/base/plain_characters.h"

namespace tlcoord {
namespace {

// Debian's Abseil has a string_view type of its own. StrSplit gives no part for a null view, but one for "".
absl::string_view to_absl(std::string_view text) { return {text.empty() ? "" : text.data(), text.size()}; }

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 0; i < a.size(); ++i) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t substituted = diagonal + (a[i] == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({substituted, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

// The length of the first character, or a negative number if it is not valid UTF-8.
int64_t first_character(std::string_view text, int32_t& code_point) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code_point);
}

// Line and paragraph separators, and the embeddings, overrides and isolates of bidirectional text.
bool changes_layout(int32_t c) { return (c >= 0x2028 && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069); }

}  // namespace

std::string_view trim(std::string_view text) {
  const absl::string_view trimmed = absl::StripAsciiWhitespace(to_absl(text));
  return {trimmed.data(), trimmed.size()};
}

std::string to_lower(std::string_view text) { return absl::AsciiStrToLower(to_absl(text)); }

std::vector<std::string> split(std::string_view text, char separator) {
  return absl::StrSplit(to_absl(text), separator);
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  return absl::StrJoin(parts, to_absl(separator));
}

std::string table(const Rows& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) text += fmt::format("{:<{}}  ", one_line(row[i]), widths[i]);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string shell_word(std::string_view word) {
  if (!word.empty() && is_alphanumeric_or(word, "_-./:,=+@")) return std::string(word);
  return "'" + absl::StrReplaceAll(std::string(word), {{"'", R"('\'')"}}) + "'";
}

std::string count_of(int64_t count, std::string_view noun) {
  const char* plural = noun.ends_with("ch") ? "es" : "s";
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural);
}

std::string nearest_word(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string lower = to_lower(word.substr(0, 100));
  std::string nearest;
  size_t least = std::max<size_t>(2, lower.size() / 3) + 1;
  for (const std::string& candidate : candidates) {
    const bool is_part = lower.size() >= 4 && candidate.find(lower) != std::string::npos;
    const size_t distance = std::min(edit_distance(lower, candidate), is_part ? 2 : least);
    if (distance < least) {
      least = distance;
      nearest = candidate;
    }
  }
  return nearest;
}

size_t find_invalid_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    int32_t code_point = 0;
    const int64_t length = first_character(text.substr(at), code_point);
    if (length < 0) return at;
    at += length;
  }
  return std::string_view::npos;
}

bool has_utf16_mark(std::string_view text) {
  return text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF");
}

int64_t line_at(std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  return 1 + std::count(before.begin(), before.end(), '\n');
}

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    int32_t c = 0;
    const int64_t length = first_character(text, c);
    const bool is_control = utf8proc_category(c) == UTF8PROC_CATEGORY_CC || changes_layout(c);
    const bool keep = length > 0 && (c == '\n' || c == '\t' || !is_control);
    safe += keep ? text.substr(0, length) : "\uFFFD";
    text.remove_prefix(std::max<int64_t>(length, 1));
  }
  return safe;
}

std::string one_line(std::string_view text) {
  return absl::StrReplaceAll(printable(text), {{"\n", "\\n"}, {"\t", "\\t"}});
}

}  // namespace tlcoord
