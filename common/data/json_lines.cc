#include "common/data/json_lines.h"

#include "common/base/text.h"
#include "common/tokenizer/unicode.h"

namespace tlcoord {

namespace {

constexpr int64_t kMostValuesInRecord = 1 << 20;
constexpr std::string_view kBetweenObjects = " \t\r\n,[]";

// The offset just past the value that starts at `begin`, or npos if it is not closed. Anything but an object
// is taken to the end of its line, for the parser to refuse.
size_t end_of_object(std::string_view text, size_t begin) {
  if (text[begin] != '{') return text.find('\n', begin);
  int64_t depth = 0;
  for (size_t at = begin; at < text.size(); at = text[at] == '"' ? end_of_json_string(text, at) : at + 1) {
    if (text[at] == '{') ++depth;
    if (text[at] == '}' && --depth == 0) return at + 1;
  }
  return std::string_view::npos;
}

}  // namespace

Boundary after_json_objects() {
  return {[](std::string_view text, size_t least) {
            size_t end = 0;
            while (end < least) {
              end = text.find_first_not_of(kBetweenObjects, end);
              if (end != std::string_view::npos) end = end_of_object(text, end);
            }
            return end;
          },
          "this object is over 64 MiB long; a JSON file has an array of objects, one for each sample"};
}

void require_whole_json(const fs::path& path) {
  constexpr int64_t kBytes = 4096;
  const File file = File::open_to_read(path);
  std::string start = file.read_at(0, kBytes);
  if (start.starts_with(kByteOrderMark)) start.erase(0, kByteOrderMark.size());
  const std::string end = file.read_at(std::max<int64_t>(0, file.size() - kBytes), kBytes);
  if (trim(start).starts_with('[')) require_closed_array(path, end);
}

void require_closed_array(const fs::path& path, std::string_view end) {
  if (!trim(end).ends_with(']'))
    throw InputError("{}: its array has no closing ']'; check that the file is complete", path.string());
}

JsonLine::JsonLine(std::string place, std::string_view text, std::string_view hint)
    : place_(std::move(place)), json_(text) {
  try {
    // The parser would take a NUL for the end of the line.
    if (text.find('\0') == std::string_view::npos) {
      object_ = parse_json_object(text, place_, kMostValuesInRecord);
      return;
    }
  } catch (const InputError& error) {
    if (find_invalid_utf8(text) == std::string_view::npos)
      throw InputError("{}; {}", replace_all(error.what(), "at line 1, ", "at "), hint);
  }
  refuse("this is not UTF-8 text; convert the file, for example with iconv");
}

const std::string& JsonLine::text(const char* key) const {
  const Json& value = member(object_, key);
  if (!value.is_string())
    refuse(fmt::format("'{}' must be a string, in quotes, and not a JSON {}", key, value.type_name()));
  return value.get_ref<const std::string&>();
}

void JsonLine::refuse(std::string_view problem) const { throw InputError("{}: {}", place_, problem); }

void JsonLine::refuse_for_lack_of(std::string_view keys) const {
  std::vector<std::string> present;
  for (const auto& [key, value] : object_.items()) {
    if (!value.is_null()) present.push_back("'" + key + "'");
  }
  refuse(fmt::format("a row needs {}; this one has {}", keys,
                     present.empty() ? "no values" : printable(join(present, ", ").substr(0, 200))));
}

JsonLines::JsonLines(DataFile file, TextChunk chunk)
    : file_(std::move(file)),
      text_(std::move(chunk.text)),
      line_(chunk.first_line),
      spans_lines_(file_.format == FileFormat::kJson) {}

bool JsonLines::advance() {
  const size_t begin = text_.find_first_not_of(spans_lines_ ? kBetweenObjects : " \t\r\n", end_);
  if (begin == std::string::npos) return false;
  line_ += std::count(&text_[begin_], &text_[begin], '\n');
  if (spans_lines_ && text_[begin] != '{')
    throw InputError(
        "{}: this is no object; a JSON file has an array of objects such as {{\"text\": \"...\"}}",
        file_.place(line_));
  begin_ = begin;
  end_ = std::min(spans_lines_ ? end_of_object(text_, begin) : text_.find('\n', begin), text_.size());
  return true;
}

JsonLine JsonLines::parse() const {
  return {file_.place(line_), trim(std::string_view(text_).substr(begin_, end_ - begin_)),
          spans_lines_ ? "a JSON file has an array of objects"
                       : "a JSONL file has one whole object on each line"};
}

}  // namespace tlcoord
