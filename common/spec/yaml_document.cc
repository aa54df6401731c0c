#include "common/spec/yaml_document.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <charconv>
#include <functional>
#include <map>
#include <sstream>

#include "common/base/text.h"

namespace tlcoord {
namespace {

using Kind = YamlNode::Kind;

constexpr int64_t kMaxFileBytes = 1 << 20;
constexpr size_t kMaxDepth = 32;
// These two count what aliases expand to.
constexpr int64_t kMaxValues = 100'000;
constexpr int64_t kMaxTextBytes = 4 * kMaxFileBytes;

// Builds the tree from the parser's events, which unlike its nodes show repeated keys and aliases.
class TreeBuilder : public YAML::EventHandler {
 public:
  using Locate = std::function<std::string(const YAML::Mark&)>;
  explicit TreeBuilder(Locate locate) : locate_(std::move(locate)) {}

  YamlNode take_root() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add(make(Kind::kNull, mark), anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    add(make(Kind::kScalar, mark, value), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto target = anchors_.find(anchor);
    if (target == anchors_.end())
      throw InputError("{}: an alias cannot refer to the value that holds it", locate_(mark));
    charge_tree(target->second, open_.size(), mark);
    add(target->second, YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({make(Kind::kList, mark), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({make(Kind::kMap, mark), anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    YamlNode node;
    YAML::anchor_t anchor;
  };

  void charge(const YamlNode& node, size_t depth, const YAML::Mark& mark) {
    text_bytes_ += std::ssize(node.text) + std::ssize(node.key);
    if (depth > kMaxDepth)
      throw InputError("{}: values nest deeper than {} levels", locate_(mark), kMaxDepth);
    if (++values_ > kMaxValues || text_bytes_ > kMaxTextBytes) {
      throw InputError("{}: the file expands to over {} values or 4 MiB", locate_(mark), kMaxValues);
    }
  }

  void charge_tree(const YamlNode& node, size_t depth, const YAML::Mark& mark) {
    charge(node, depth, mark);
    for (const YamlNode& child : node.children) charge_tree(child, depth + 1, mark);
  }

  YamlNode make(Kind kind, const YAML::Mark& mark, const std::string& text = "") {
    if (find_invalid_utf8(text) != std::string::npos || text.find('\0') != std::string::npos) {
      throw InputError("{}: this value is not UTF-8 text", locate_(mark));
    }
    YamlNode node{.kind = kind, .text = text, .place = locate_(mark)};
    charge(node, open_.size(), mark);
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

  void add(YamlNode node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    if (open_.empty()) {
      root_ = std::move(node);
    } else {
      open_.back().node.children.push_back(std::move(node));
    }
  }

  Locate locate_;
  YamlNode root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, YamlNode> anchors_;
  int64_t values_ = 0;
  int64_t text_bytes_ = 0;
};

YamlNode parse(const std::string& text, const TreeBuilder::Locate& locate) {
  std::istringstream stream(text);
  YamlNode root;
  try {
    YAML::Parser parser(stream);
    TreeBuilder builder(locate);
    while (parser.HandleNextDocument(builder)) {
      YamlNode document = builder.take_root();
      if (document.kind == Kind::kNull) continue;
      if (root.kind != Kind::kNull)
        throw InputError("{}: a second document starts here; keep one to a file", document.place);
      root = std::move(document);
    }
  } catch (const YAML::Exception& error) {
    throw InputError("{}: not valid YAML ({}); check the indentation, quotes and brackets",
                     locate(error.mark), error.msg);
  }
  return root;
}

// The parser misreads these or blames another line.
void refuse_pasting_faults(const std::string& text, const fs::path& path) {
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    ++number;
    const std::string_view content = trim(line);
    if (content.empty() || content.starts_with('#')) continue;
    if (line.find('\t') < line.find_first_not_of(" \t")) {
      throw InputError("{}:{}: this line is indented with a tab; YAML needs spaces", path.string(), number);
    }
    if (content.starts_with("\u00A0") || line.find(":\u00A0") != std::string::npos) {
      throw InputError("{}:{}: this line has no-break spaces; retype them as plain ones", path.string(),
                       number);
    }
    if (line.starts_with("```")) throw InputError("{}:{}: remove this Markdown fence", path.string(), number);
  }
}

// JSON writes a character past U+FFFF as two \u escapes, which YAML does not join.
std::string join_surrogates(const std::string& json) {
  const auto unit_at = [&](size_t at) {
    uint32_t unit = 0;
    if (at + 6 <= json.size() && json.compare(at, 2, "\\u") == 0)
      std::from_chars(&json[at + 2], &json[at + 6], unit, 16);
    return unit;
  };
  std::string joined;
  for (size_t at = 0; at < json.size();) {
    const bool is_pair = unit_at(at) >> 10 == 0x36 && unit_at(at + 6) >> 10 == 0x37;
    const size_t length = is_pair ? 12 : (json[at] == '\\' ? 2 : 1);
    joined += is_pair ? fmt::format("\\U{:08X}",
                                    0x10000 + ((unit_at(at) & 0x3FF) << 10 | (unit_at(at + 6) & 0x3FF)))
                      : json.substr(at, length);
    at += length;
  }
  return joined;
}

// Unix line ends, and nothing on blank lines: the parser refuses a tab even there.
std::string tidy_lines(std::string_view text) {
  std::string unix_text;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") unix_text += text[i] == '\r' ? '\n' : text[i];
  }
  std::vector<std::string> lines = split(unix_text, '\n');
  for (std::string& line : lines) {
    if (trim(line).empty()) line.clear();
  }
  return join(lines, "\n");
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
  std::string text = tidy_lines(read_text_file(path, kMaxFileBytes));
  if (trim(text).starts_with('{')) {
    text = join_surrogates(text);
  } else {
    refuse_pasting_faults(text, path);
  }
  YamlNode root =
      parse(text, [&](const YAML::Mark& mark) { return fmt::format("{}:{}", path.string(), mark.line + 1); });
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
                            : parse(text, [&](const YAML::Mark& /*mark*/) { return place; });
  value.key = keys.back();
  value.place = place;

  YamlNode* at = &root;
  for (const std::string& key : keys) {
    if (at->kind == Kind::kNull) at->kind = Kind::kMap;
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
