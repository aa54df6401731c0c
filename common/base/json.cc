#include "common/base/json.h"

#include "common/base/error.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int kMaxDepth = 64;

// The library's parser does not recurse, but copying and printing a value do.
bool nests_too_deep(const Json& value, int depth) {
  if (!value.is_structured()) return false;
  return depth >= kMaxDepth || std::any_of(value.begin(), value.end(), [&](const Json& child) {
           return nests_too_deep(child, depth + 1);
         });
}

}  // namespace

Json parse_json_object(std::string_view text, std::string_view source) {
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    throw InputError("{}: is not valid JSON: {}", source, printable(what.substr(what.find("] ") + 2, 200)));
  }
  if (!value.is_object()) throw InputError("{}: must hold one JSON object, in braces", source);
  if (nests_too_deep(value, 0)) throw InputError("{}: nests deeper than {} levels", source, kMaxDepth);
  return value;
}

const Json& member(const Json& object, const std::string& key) {
  static const Json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

}  // namespace tlcoord
