#pragma once

#include <algorithm>
#include <cctype>
#include <string_view>

namespace tlcoord {

// Whether `c` is an ASCII letter or digit, or one of `others`.
inline bool is_alphanumeric_or(char c, std::string_view others) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || others.find(c) != std::string_view::npos;
}

// Whether that holds for every character of `text`.
inline bool is_alphanumeric_or(std::string_view text, std::string_view others) {
  return std::ranges::all_of(text, [&](char c) { return is_alphanumeric_or(c, others); });
}

}  // namespace tlcoord
