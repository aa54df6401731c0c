#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace tlcoord {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

// Parses a JSON object nested at most 64 deep. Errors are InputErrors that start with `source`. The limits
// are checked first, so refusing a file takes no memory.
Json parse_json_object(std::string_view text, std::string_view source, int64_t most_values = 1 << 24);

// The offset just past the JSON string whose opening quote is at `begin`, or npos if it is not closed.
size_t end_of_json_string(std::string_view text, size_t begin);

// The member `key`, or null where it is missing or `object` is no object.
const Json& member(const Json& object, const std::string& key);

}  // namespace tlcoord
