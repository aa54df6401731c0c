#include "common/base/units.h"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <cmath>
#include <span>

#include "common/base/error.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

struct Unit {
  std::string_view name;
  double factor;
};

constexpr double kKi = 1024;
constexpr auto kSizeUnits = std::to_array<Unit>({{"", 1},
                                                 {"b", 1},
                                                 {"kb", 1e3},
                                                 {"mb", 1e6},
                                                 {"gb", 1e9},
                                                 {"tb", 1e12},
                                                 {"kib", kKi},
                                                 {"mib", 0x1p20},
                                                 {"gib", 0x1p30},
                                                 {"tib", 0x1p40},
                                                 {"ki", kKi},
                                                 {"mi", 0x1p20},
                                                 {"gi", 0x1p30},
                                                 {"ti", 0x1p40}});
constexpr auto kTimeUnits =
    std::to_array<Unit>({{"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"min", 60e3}, {"h", 3600e3}, {"d", 86400e3}});
constexpr double kLargestExactInteger = 0x1p53;
constexpr double kLongestDurationMs = 3650 * 86400e3;  // keeps sums of clock times far from overflow

std::string_view take_while(std::string_view& text, bool (*belongs)(char)) {
  size_t length = 0;
  while (length < text.size() && belongs(text[length])) ++length;
  const std::string_view taken = text.substr(0, length);
  text = trim(text.substr(length));
  return taken;
}

// Takes one number and its unit from the front of `text`.
std::optional<double> take_quantity(std::string_view& text, std::span<const Unit> units) {
  const auto number =
      parse_number(take_while(text, [](char c) { return std::isdigit(c) != 0 || c == '.' || c == '_'; }));
  const std::string name = to_lower(take_while(text, [](char c) { return std::isalpha(c) != 0; }));
  for (const Unit& unit : units) {
    if (number && unit.name == name) return *number * unit.factor;
  }
  return std::nullopt;
}

template <typename Number>
std::optional<Number> parse_whole(std::string_view text) {
  std::string digits(text.substr(text.starts_with('+') ? 1 : 0));
  std::erase(digits, '_');
  Number value{};
  const char* end = digits.data() + digits.size();
  const auto result = std::from_chars(digits.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

}  // namespace

std::optional<double> parse_number(std::string_view text) {
  const auto value = parse_whole<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  if (const auto exact = parse_whole<int64_t>(text)) return exact;
  // "10.000" is ten thousand to many people, so a point is only taken with an exponent or as ".0".
  if (text.find_first_of("eE") == std::string_view::npos && !text.ends_with(".0")) return std::nullopt;
  const auto value = parse_number(text);
  if (!value || std::abs(*value) > kLargestExactInteger || *value != std::floor(*value)) return std::nullopt;
  return static_cast<int64_t>(*value);
}

std::optional<int64_t> parse_size(std::string_view text) {
  const auto bytes = take_quantity(text, kSizeUnits);
  if (!bytes || !text.empty() || *bytes > kLargestExactInteger) return std::nullopt;
  return std::llround(*bytes);
}

std::optional<Milliseconds> parse_duration(std::string_view text) {
  double total_ms = 0;
  do {
    const auto part_ms = take_quantity(text, kTimeUnits);
    if (!part_ms) return std::nullopt;
    total_ms += *part_ms;
  } while (!text.empty());
  if (total_ms > kLongestDurationMs) return std::nullopt;
  return Milliseconds(std::llround(total_ms));
}

Milliseconds parse_duration_flag(std::string_view flag, std::string_view text) {
  const auto duration = parse_duration(text);
  if (!duration || duration->count() == 0)
    throw InputError("{} must be a time above zero with its unit, such as 500ms or 10m, not '{}'", flag,
                     text);
  return *duration;
}

std::string format_size(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / kKi;
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if (value < kKi) return fmt::format("{:.1f} {}", value, unit);
    value /= kKi;
  }
  return fmt::format("{:.1f} TiB", value);
}

std::string format_duration(double seconds) {
  if (seconds < 9.95) return fmt::format("{:g}s", std::round(seconds * 100) / 100);
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string format_count(int64_t count) {
  std::string text = std::to_string(count);
  const int first_digit = count < 0 ? 1 : 0;
  for (auto at = std::ssize(text) - 3; at > first_digit; at -= 3) text.insert(at, 1, ',');
  return text;
}

}  // namespace tlcoord
