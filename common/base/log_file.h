#pragma once

#include <string>

#include "common/base/files.h"

// A rank's log keeps its offsets for good. Its old part is dropped by making it a hole in the file.
namespace tlcoord {

inline constexpr int64_t kKeptLogBytes = 64 << 20;

// Frees all but about the last `keep_bytes`.
void trim_log(int fd, int64_t keep_bytes = kKeptLogBytes);

struct LogPiece {
  int64_t offset = 0;  // past the one asked for, if that was dropped
  std::string bytes;
};

LogPiece read_log(const File& file, int64_t offset, int64_t max_bytes);

// The last whole lines within `max_bytes`, fit to show.
std::string tail_of_log(int fd, int64_t max_bytes);

// What a terminal would be left showing of a line that redraws itself, without colours, and fit to show.
std::string plain_line(std::string_view line);

}  // namespace tlcoord
