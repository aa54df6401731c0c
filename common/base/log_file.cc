#include "common/base/log_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int64_t kHoleUnit = 1 << 20;

int64_t size_of_file(int fd) {
  struct stat status {};
  return fstat(fd, &status) == 0 ? status.st_size : 0;
}

// Colours and cursor movements.
std::string without_escapes(std::string_view line) {
  std::string plain;
  for (size_t at = 0; at < line.size();) {
    const size_t escape = std::min(line.find("\x1B[", at), line.size());
    plain += line.substr(at, escape - at);
    at = escape == line.size()
             ? escape
             : std::min(line.find_first_not_of("0123456789;?", escape + 2), line.size()) + 1;
  }
  return plain;
}

}  // namespace

void trim_log(int fd, int64_t keep_bytes) {
  const int64_t end = (size_of_file(fd) - keep_bytes) / kHoleUnit * kHoleUnit;
  if (end > 0) fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, end);
}

LogPiece read_log(const File& file, int64_t offset, int64_t max_bytes) {
  while (true) {
    const int64_t start = lseek(file.fd(), offset, SEEK_DATA);
    if (start < 0) return {std::max(offset, file.size())};
    LogPiece piece{start, file.read_at(start, max_bytes)};
    if (lseek(file.fd(), start, SEEK_DATA) != start) continue;  // it was dropped while we read
    // A hole ends on a block's edge, which may be short of the first real byte.
    const size_t padding =
        start > offset ? std::min(piece.bytes.find_first_not_of('\0'), piece.bytes.size()) : 0;
    return {start + static_cast<int64_t>(padding), piece.bytes.erase(0, padding)};
  }
}

std::string tail_of_log(int fd, int64_t max_bytes) {
  const int64_t begin = std::max<int64_t>(0, size_of_file(fd) - max_bytes);
  std::string tail(max_bytes, '\0');
  tail.resize(std::max<ssize_t>(0, pread(fd, tail.data(), tail.size(), begin)));
  tail.erase(0, tail.find_first_not_of('\0'));  // what was dropped
  std::vector<std::string> lines = split(trim(tail), '\n');
  if (begin > 0 && lines.size() > 1) lines.erase(lines.begin());
  for (std::string& line : lines) line = plain_line(line);
  return join(lines, "\n");
}

std::string plain_line(std::string_view line) {
  line = line.substr(0, line.find_last_not_of('\r') + 1);
  return printable(without_escapes(line.substr(line.rfind('\r') + 1)));
}

}  // namespace tlcoord
