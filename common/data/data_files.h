#pragma once

#include <string>
#include <vector>

#include "common/base/files.h"
#include "proto/forward.h"

namespace tlcoord {

enum class FileFormat {
  kText,
  kJsonl,
  kUint16,
  kUint32,
  kLlmc,
  kMegatron,
  kPrepared,
  kJson,
  kInt64,
  kCsv,
  kParquet
};

struct DataFile {
  fs::path path;
  FileFormat format = FileFormat::kText;
  int entry = 0;  // of data.train or data.validation, which named it

  bool is_table() const { return format == FileFormat::kCsv || format == FileFormat::kParquet; }
  bool has_records() const {
    return format == FileFormat::kJsonl || format == FileFormat::kJson || is_table();
  }
  bool is_text() const { return format == FileFormat::kText || has_records(); }
  // For messages: "a.jsonl:3", or "a.parquet, row 3".
  std::string place(int64_t line) const;
};

// The files that the paths and globs name, each glob's in byte order. Megatron's pair is named by its .bin.
// Errors start with `key`, and give `cure` for a pattern that matches nothing. `is_wanted` is asked of each
// file, and told whether a glob found it.
using FileFilter = std::function<bool(const fs::path& path, bool is_by_glob)>;
std::vector<fs::path> expand_data_paths(std::string_view key, const std::vector<std::string>& patterns,
                                        std::string_view cure, const FileFilter& is_wanted = {});

// Resolves `auto`. Refuses a file that is plainly something else than it would be read as.
FileFormat detect_format(const fs::path& path, v1::DataFormat stated, int vocabulary);

}  // namespace tlcoord
