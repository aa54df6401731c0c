#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/data/data_files.h"

namespace tlcoord {

class PythonHelper;

// The text of a data file, from start to end. A compressed file is unpacked, and a table becomes JSONL. Only
// those two start Python, on the thread that constructs this.
class FileStream {
 public:
  explicit FileStream(const DataFile& file);
  FileStream(const FileStream&) = delete;
  FileStream& operator=(const FileStream&) = delete;
  ~FileStream();

  // Appends to `text` until that has at least `size` bytes, or the file ends.
  void fill(std::string& text, size_t size);
  // How much of the file on disk has been read.
  int64_t bytes_done() const { return bytes_done_; }

 private:
  std::optional<File> file_;
  std::unique_ptr<PythonHelper> helper_;
  int64_t bytes_done_ = 0;
};

// "gzip", "zstd" or "", going by a file's first bytes.
std::string_view compression_of(std::string_view start);
// Whether FileStream needs Python for it.
bool is_converted(const DataFile& file);

}  // namespace tlcoord
