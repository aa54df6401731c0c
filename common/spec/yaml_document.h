#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/files.h"

namespace tlcoord {

// A YAML value that remembers where it was written. Scalars stay text: the schema decides their type.
struct YamlNode {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string key;    // within the parent map
  std::string text;   // of a scalar
  std::string place;  // "job.yaml:12", or "--set a.b=c"
  std::vector<YamlNode> children;

  const YamlNode* find(std::string_view child_key) const;
};

// Reads one YAML or JSON document of at most 1 MiB, 32 levels and 100,000 values, whose top is a map.
YamlNode load_yaml(const fs::path& path);

// Applies one `--set a.b=value`.
void apply_override(YamlNode& root, const std::string& assignment);

// Where the dotted `key`, or else its nearest enclosing section, was written.
const std::string& place_of(const YamlNode& root, std::string_view key);

}  // namespace tlcoord
