#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/time.h"

namespace tlcoord {

// Each parser takes the whole text or nothing.
std::optional<double> parse_number(std::string_view text);          // "0.1", "1e-4", "1_000"; finite
std::optional<int64_t> parse_integer(std::string_view text);        // "12", "1e4", "10_000"
std::optional<int64_t> parse_size(std::string_view text);           // "25MiB", "8 GB", "4096"
std::optional<Milliseconds> parse_duration(std::string_view text);  // "500ms", "1h30m"; needs a unit

// Throws an InputError that names `flag`.
Milliseconds parse_duration_flag(std::string_view flag, std::string_view text);

std::string format_size(int64_t bytes);
std::string format_duration(double seconds);
std::string format_count(int64_t count);  // "12,345"

}  // namespace tlcoord
