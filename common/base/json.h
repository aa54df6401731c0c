#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace tlcoord {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

// Parses a JSON object nested at most 64 deep. Errors are InputErrors that start with `source`.
Json parse_json_object(std::string_view text, std::string_view source);

// The member `key`, or null where it is missing or `object` is no object.
const Json& member(const Json& object, const std::string& key);

}  // namespace tlcoord
