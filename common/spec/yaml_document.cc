#include "common/spec/yaml_document.h"

#include <libfyaml.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "common/base/text.h"

namespace tlcoord {
namespace {

using Kind = YamlNode::Kind;

constexpr int64_t kMaxFileBytes = 1 << 20;
constexpr size_t kMaxDepth = 32;
// These two count what aliases expand to.
constexpr int64_t kMaxValues = 100'000;
constexpr int64_t kMaxTextBytes = 4 * kMaxFileBytes;

using Locate = std::function<std::string(int line)>;

std::string text_of(fy_token* token) {
  size_t size = 0;
  const char* text = token != nullptr ? fy_token_get_text(token, &size) : nullptr;
  return text != nullptr ? std::string(text, size) : "";
}

bool is_null(fy_token* scalar) {
  if (scalar == nullptr) return true;
  const std::string text = text_of(scalar);
  return fy_token_scalar_style(scalar) == FYSS_PLAIN &&
         (text.empty() || text == "~" || text == "null" || text == "Null" || text == "NULL");
}

// Builds the tree from the parser's events, which unlike its nodes show repeated keys and aliases.
class TreeBuilder {
 public:
  explicit TreeBuilder(Locate locate) : locate_(std::move(locate)) {}

  YamlNode take_root() { return std::move(root_); }

  void take(fy_event& event) {
    if (const fy_mark* mark = fy_event_start_mark(&event)) line_ = mark->line + 1;
    switch (event.type) {
      case FYET_SCALAR:
        return add(is_null(event.scalar.value) ? make(Kind::kNull)
                                               : make(Kind::kScalar, text_of(event.scalar.value)),
                   text_of(event.scalar.anchor));
      case FYET_ALIAS: return add_alias(text_of(event.alias.anchor));
      case FYET_SEQUENCE_START:
        return open_.push_back({make(Kind::kList), text_of(event.sequence_start.anchor)});
      case FYET_MAPPING_START:
        return open_.push_back({make(Kind::kMap), text_of(event.mapping_start.anchor)});
      case FYET_SEQUENCE_END:
      case FYET_MAPPING_END: return close();
      default: return;
    }
  }

 private:
  struct Open {
    YamlNode node;
    std::string anchor;
  };

  void add_alias(const std::string& anchor) {
    if (std::ranges::count(open_, anchor, &Open::anchor) > 0)
      throw InputError("{}: an alias cannot refer to the value that holds it", locate_(line_));
    const auto target = anchors_.find(anchor);
    if (target == anchors_.end()) {
      throw InputError("{0}: YAML reads *{1} as an alias; if it is a glob, write \"*{1}\"", locate_(line_),
                       anchor.substr(0, 80));
    }
    charge_tree(target->second, open_.size());
    add(target->second, "");
  }

  void charge(const YamlNode& node, size_t depth) {
    text_bytes_ += std::ssize(node.text) + std::ssize(node.key);
    if (depth > kMaxDepth)
      throw InputError("{}: values nest deeper than {} levels", locate_(line_), kMaxDepth);
    if (++values_ > kMaxValues || text_bytes_ > kMaxTextBytes) {
      throw InputError("{}: the file expands to over {} values or 4 MiB", locate_(line_), kMaxValues);
    }
  }

  void charge_tree(const YamlNode& node, size_t depth) {
    charge(node, depth);
    for (const YamlNode& child : node.children) charge_tree(child, depth + 1);
  }

  YamlNode make(Kind kind, const std::string& text = "") {
    if (find_invalid_utf8(text) != std::string::npos || text.find('\0') != std::string::npos) {
      throw InputError("{}: this value is not UTF-8 text", locate_(line_));
    }
    YamlNode node{.kind = kind, .text = text, .place = locate_(line_)};
    charge(node, open_.size());
    return node;
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    if (done.node.kind == Kind::kMap) done.node.children = pair_up(std::move(done.node.children));
    add(std::move(done.node), done.anchor);
  }

  // A map's events alternate between keys and values.
  static std::vector<YamlNode> pair_up(std::vector<YamlNode> items) {
    std::vector<YamlNode> entries;
    std::map<std::string, std::string> places;
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const YamlNode& key = items[i];
      if (key.kind != Kind::kScalar) throw InputError("{}: a key must be a plain word", key.place);
      if (const auto [first, is_new] = places.emplace(key.text, key.place); !is_new) {
        throw InputError("{}: '{}' is given twice, first at {}; keep one", key.place, key.text,
                         first->second);
      }
      entries.push_back(std::move(items[i + 1]));
      entries.back().key = key.text;
      entries.back().place = key.place;
    }
    return entries;
  }

  void add(YamlNode node, const std::string& anchor) {
    if (!anchor.empty()) anchors_[anchor] = node;
    if (!open_.empty()) return open_.back().node.children.push_back(std::move(node));
    if (node.kind == Kind::kNull) return;
    if (root_.kind != Kind::kNull)
      throw InputError("{}: a second document starts here; keep one to a file", node.place);
    root_ = std::move(node);
  }

  Locate locate_;
  YamlNode root_;
  std::vector<Open> open_;
  std::map<std::string, YamlNode> anchors_;
  int line_ = 1;
  int64_t values_ = 0;
  int64_t text_bytes_ = 0;
};

class SyntaxError : public InputError {
 public:
  using InputError::InputError;
};

YamlNode parse(const std::string& text, const Locate& locate) {
  fy_diag_cfg quiet{};
  fy_diag_cfg_default(&quiet);
  quiet.fp = nullptr;
  const std::unique_ptr<fy_diag, decltype(&fy_diag_destroy)> errors(fy_diag_create(&quiet), fy_diag_destroy);
  fy_diag_set_collect_errors(errors.get(), true);
  const fy_parse_cfg options{
      .flags = static_cast<fy_parse_cfg_flags>(FYPCF_QUIET | FYPCF_JSON_NONE | FYPCF_SLOPPY_FLOW_INDENTATION),
      .diag = errors.get()};
  const std::unique_ptr<fy_parser, decltype(&fy_parser_destroy)> parser(fy_parser_create(&options),
                                                                        fy_parser_destroy);
  fy_parser_set_string(parser.get(), text.data(), text.size());

  TreeBuilder builder(locate);
  const auto release = [&](fy_event* event) { fy_parser_event_free(parser.get(), event); };
  while (const std::unique_ptr<fy_event, decltype(release)> event{fy_parser_parse(parser.get()), release})
    builder.take(*event);
  void* cursor = nullptr;
  const fy_diag_error* error = fy_diag_errors_iterate(errors.get(), &cursor);
  if (error == nullptr && !fy_parser_get_stream_error(parser.get())) return builder.take_root();
  throw SyntaxError("{}: not valid YAML ({}); check the indentation, quotes and brackets",
                    locate(error != nullptr ? error->line : 1),
                    error != nullptr ? error->msg : "it cannot be read");
}

// Explains a file that could not be read, if it has one of the faults that pasting leaves.
void name_pasting_fault(const std::vector<std::string>& lines, const Locate& locate) {
  for (int number = 1; number <= std::ssize(lines); ++number) {
    const std::string& line = lines[number - 1];
    const std::string_view content = trim(line);
    if (content.empty() || content.starts_with('#')) continue;
    if (line.starts_with('\t'))
      throw InputError("{}: this line is indented with a tab; YAML needs spaces", locate(number));
    if (content.starts_with("\u00A0") || line.find(":\u00A0") != std::string::npos)
      throw InputError("{}: this line has no-break spaces; retype them as plain ones", locate(number));
    if (line.starts_with("```")) throw InputError("{}: remove this Markdown fence", locate(number));
    for (const char quote : {'"', '\''}) {
      if (line.find(std::string(": ") + quote) != std::string::npos && std::ranges::count(line, quote) == 1)
        throw InputError("{}: the quote on this line is not closed", locate(number));
    }
  }
}

YamlNode parse_file(const std::string& text, const Locate& locate) {
  try {
    return parse(text, locate);
  } catch (const SyntaxError&) {
    // libfyaml refuses a tab on some blank lines, which YAML allows and editors leave.
    std::vector<std::string> lines = split(text, '\n');
    for (std::string& line : lines) {
      if (trim(line).empty()) line.clear();
    }
    if (const std::string blanked = join(lines, "\n"); blanked != text) return parse_file(blanked, locate);
    if (!trim(text).starts_with('{')) name_pasting_fault(lines, locate);
    throw;
  }
}

}  // namespace

const YamlNode* YamlNode::find(std::string_view child_key) const {
  if (kind != Kind::kMap) return nullptr;
  for (const YamlNode& child : children) {
    if (child.key == child_key) return &child;
  }
  return nullptr;
}

YamlNode load_yaml(const fs::path& path) {
  YamlNode root = parse_file(read_text_file(path, kMaxFileBytes),
                             [&](int line) { return fmt::format("{}:{}", path.string(), line); });
  if (root.kind != Kind::kMap) {
    throw InputError("{}: {}; it should hold lines of the form 'key: value'", path.string(),
                     root.kind == Kind::kNull ? "the file is empty" : "the file has no keys");
  }
  root.place = path.string();
  return root;
}

void apply_override(YamlNode& root, const std::string& assignment) {
  std::string place = "--set " + printable(assignment);
  const size_t equals = assignment.find('=');
  const std::vector<std::string> keys = split(std::string_view(assignment).substr(0, equals), '.');
  if (equals == std::string::npos || keys.size() > kMaxDepth ||
      std::count(keys.begin(), keys.end(), "") > 0 || find_invalid_utf8(assignment) != std::string::npos) {
    throw InputError("{}: expected KEY=VALUE, such as train.steps=100", place);
  }

  // Only lists, maps, quoted text and null are parsed, so that "#" and ": " stay in plain values.
  const std::string text = assignment.substr(equals + 1);
  const bool is_plain =
      keys[0] == "env" ? keys.size() > 1 : text.find_first_of("[{\"'") != 0 && text != "null";
  YamlNode value = is_plain ? YamlNode{.kind = Kind::kScalar, .text = text}
                            : parse(text, [&](int /*line*/) { return place; });
  value.key = keys.back();
  value.place = place;

  YamlNode* at = &root;
  for (const std::string& key : keys) {
    const bool takes_defaults =
        at->kind == Kind::kScalar && to_lower(at->text) == "true";  // as in `lora: true`
    if (at->kind == Kind::kNull || takes_defaults) at->kind = Kind::kMap;
    if (at->kind != Kind::kMap)
      throw InputError("{}: '{}' has no keys within it; set it as a whole", place, at->key);
    auto* child = const_cast<YamlNode*>(at->find(key));
    at = child != nullptr ? child : &at->children.emplace_back(YamlNode{.key = key, .place = place});
  }
  *at = std::move(value);
}

const std::string& place_of(const YamlNode& root, std::string_view key) {
  const YamlNode* at = &root;
  for (const std::string& part : split(key, '.')) {
    const YamlNode* child = at->find(part);
    if (child == nullptr) break;
    at = child;
  }
  return at->place;
}

}  // namespace tlcoord
