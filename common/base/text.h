#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tlcoord {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string_view trim(std::string_view text);
std::string to_lower(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

// Lines with aligned columns.
using Rows = std::vector<std::vector<std::string>>;
std::string table(const Rows& rows);

// In quotes if a POSIX shell would otherwise not take it as one word, as it is.
std::string shell_word(std::string_view word);

// "1 rank", "2 ranks".
std::string count_of(int64_t count, std::string_view noun);

// The candidate that `word` is likely a misspelling of, or "".
std::string nearest_word(std::string_view word, const std::vector<std::string>& candidates);

// The offset of the first byte that is not part of valid UTF-8, or npos.
size_t find_invalid_utf8(std::string_view text);

bool has_utf16_mark(std::string_view text);

// The line, from 1, that holds byte `offset`.
int64_t line_at(std::string_view text, size_t offset);

// Valid UTF-8 with no control characters but newline and tab, and none that reorders the text around it: safe
// in a message and on a terminal.
std::string printable(std::string_view text);
// The same with newlines and tabs as \n and \t, so that users' text cannot pose as a line of ours.
std::string one_line(std::string_view text);

}  // namespace tlcoord
