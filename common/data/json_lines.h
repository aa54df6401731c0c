#pragma once

#include "common/base/json.h"
#include "common/data/text_reader.h"

namespace tlcoord {

// One line's object. Its errors name the file and the line.
class JsonLine {
 public:
  JsonLine(std::string place, std::string_view text, std::string_view hint);

  const std::string& place() const { return place_; }
  const std::string& json() const { return json_; }  // as the file has it

  // A null counts as missing, since tables are written with one in each empty cell.
  bool has(const char* key) const { return !member(object_, key).is_null(); }
  const Json& operator[](const char* key) const { return member(object_, key); }
  const std::string& text(const char* key) const;

  [[noreturn]] void refuse(std::string_view problem) const;
  // Lists the keys that the line has instead.
  [[noreturn]] void refuse_for_lack_of(std::string_view keys) const;

 private:
  std::string place_;
  std::string json_;
  Json object_;
};

// A JSON file has an array of objects, or objects one after another, and each may span lines. Its chunks end
// after an object.
Boundary after_json_objects();
// Refuses an array that is not closed, which no single chunk would show.
void require_whole_json(const fs::path& path);
// The same for a file that is known to start with '[', and that ends with `end`.
void require_closed_array(const fs::path& path, std::string_view end);

// The objects of a chunk: its lines that are not blank, or those of a JSON file.
class JsonLines {
 public:
  JsonLines(DataFile file, TextChunk chunk);

  bool advance();  // false after the last
  JsonLine parse() const;
  int64_t line() const { return line_; }

 private:
  DataFile file_;
  std::string text_;
  size_t begin_ = 0;
  size_t end_ = 0;
  int64_t line_;  // at `begin_`
  bool spans_lines_;
};

}  // namespace tlcoord
