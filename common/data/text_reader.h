#pragma once

#include <optional>

#include "common/data/file_stream.h"

namespace tlcoord {

struct TextChunk {
  std::string text;
  int64_t offset = 0;  // in the file's text
  int64_t first_line = 1;
  bool is_first = false;
  bool is_last = false;
  int64_t file_bytes = 0;  // about how much of the file on disk it stands for
};

// Where a chunk may end.
struct Boundary {
  // The first such place at or after `least`, or npos.
  std::function<size_t(std::string_view text, size_t least)> find;
  std::string_view lacking;  // what to say of 64 MiB without one
};

// Reads a file's text in chunks of about 1 MiB, less its byte-order mark. An empty file has one chunk.
class TextReader {
 public:
  TextReader(const DataFile& file, Boundary boundary);

  std::optional<TextChunk> next();

 private:
  size_t fill_chunk();

  DataFile file_;
  FileStream stream_;
  Boundary boundary_;
  std::string ahead_;  // read, and in no chunk yet
  int64_t offset_ = 0;
  int64_t line_ = 1;
  int64_t file_bytes_ = 0;
  bool has_begun_ = false;
  bool has_ended_ = false;
};

}  // namespace tlcoord
