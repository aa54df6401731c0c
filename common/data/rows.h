#pragma once

#include <optional>

#include "common/data/json_lines.h"

namespace tlcoord {

// The chunks of a file that has records. Each ends after a record.
class RecordChunks {
 public:
  explicit RecordChunks(const DataFile& file);

  std::optional<TextChunk> next();

 private:
  DataFile file_;
  TextReader reader_;
  bool is_array_ = false;
};

// The records of a whole file.
class RowReader {
 public:
  explicit RowReader(const DataFile& file) : RowReader(file, file) {}
  // Errors name `original`, of which `file` is a copy.
  RowReader(const DataFile& file, const DataFile& original)
      : file_(original), chunks_(file), lines_(file, {}) {}

  bool advance();  // false after the last
  JsonLine parse() const { return lines_.parse(); }
  int64_t line() const { return lines_.line(); }

 private:
  DataFile file_;
  RecordChunks chunks_;
  JsonLines lines_;
};

// The key by which a row holds a chat in one of the forms of _helpers/chat_rows.py, or null.
const char* chat_key_of(const JsonLine& row);

enum class RowKind { kDocument, kExample, kChat };

// Of a row of training data. `text`, and `prompt` with `completion` as strings, go before a chat's keys.
RowKind kind_of(const JsonLine& row);

}  // namespace tlcoord
