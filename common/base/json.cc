#include "common/base/json.h"

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

constexpr int kMaxDepth = 64;

void check_limits(std::string_view text, std::string_view source, int64_t most_values) {
  int depth = 0;
  int64_t values = 0;
  for (size_t at = 0; at < text.size(); at = text[at] == '"' ? end_of_json_string(text, at) : at + 1) {
    const bool opens = text[at] == '{' || text[at] == '[';
    if (text[at] == '}' || text[at] == ']') --depth;
    if (opens && ++depth > kMaxDepth) throw InputError("{}: nests deeper than {} levels", source, kMaxDepth);
    if ((opens || text[at] == ',') && ++values > most_values)
      throw InputError("{}: has over {} values, which is the limit", source, format_count(most_values));
  }
}

}  // namespace

size_t end_of_json_string(std::string_view text, size_t begin) {
  for (size_t at = begin + 1; at < text.size(); at += text[at] == '\\' ? 2 : 1) {
    if (text[at] == '"') return at + 1;
  }
  return std::string_view::npos;
}

Json parse_json_object(std::string_view text, std::string_view source, int64_t most_values) {
  check_limits(text, source, most_values);
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    throw InputError("{}: is not valid JSON: {}", source, printable(what.substr(what.find("] ") + 2, 200)));
  }
  if (!value.is_object()) throw InputError("{}: must hold one JSON object, in braces", source);
  return value;
}

const Json& member(const Json& object, const std::string& key) {
  static const Json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

}  // namespace tlcoord
