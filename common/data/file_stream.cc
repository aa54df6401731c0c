#include "common/data/file_stream.h"

#include <vector>

#include "common/base/python_helper.h"

namespace tlcoord {
namespace {

std::string_view compression_of_file(const fs::path& path) {
  return compression_of(File::open_to_read(path).read_at(0, 4));
}

}  // namespace

std::string_view compression_of(std::string_view start) {
  if (start.starts_with("\x1F\x8B\x08")) return "gzip";
  // pzstd's files start with a skippable frame.
  if (start.starts_with("\x28\xB5\x2F\xFD") || start.starts_with("\x50\x2A\x4D\x18")) return "zstd";
  return "";
}

bool is_converted(const DataFile& file) {
  return file.is_table() || (file.is_text() && !compression_of_file(file.path).empty());
}

FileStream::FileStream(const DataFile& file) {
  if (!is_converted(file)) {
    file_ = File::open_to_read(file.path);
    return;
  }
  const std::string path = file.path;
  Json request = {{"path", std::vector<uint8_t>(path.begin(), path.end())},  // it need not be UTF-8
                  {"compression", compression_of_file(file.path)},
                  {"table", ""}};
  if (file.is_table()) request["table"] = file.format == FileFormat::kCsv ? "csv" : "parquet";
  helper_ = std::make_unique<PythonHelper>("files", request, "reading " + path);
}

FileStream::~FileStream() = default;

void FileStream::fill(std::string& text, size_t size) {
  if (file_ && text.size() < size) {
    const std::string more = file_->read_at(bytes_done_, static_cast<int64_t>(size - text.size()));
    bytes_done_ += std::ssize(more);
    text += more;
  }
  while (helper_ && text.size() < size) {
    const std::optional<std::string> piece = helper_->next();
    if (!piece) return;
    piece->copy(reinterpret_cast<char*>(&bytes_done_), sizeof bytes_done_);
    text.append(*piece, sizeof bytes_done_);
  }
}

}  // namespace tlcoord
