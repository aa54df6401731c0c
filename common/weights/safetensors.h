#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/base/files.h"

namespace tlcoord {

using SafetensorsMetadata = std::map<std::string, std::string>;

struct StoredTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string_view bytes;

  bool is_floating() const { return dtype == "F32" || dtype == "F16" || dtype == "BF16"; }
  // Converts `count` elements, `step` apart from element `first`, to float32.
  void read(int64_t first, int64_t step, int64_t count, float* out) const;
};

// A mapped file whose header has been checked against its size.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(fs::path path);

  const fs::path& path() const { return path_; }
  const MappedFile& file() const { return file_; }
  std::string_view header() const { return header_; }
  const SafetensorsMetadata& metadata() const { return metadata_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

 private:
  fs::path path_;
  MappedFile file_;
  std::string_view header_;
  SafetensorsMetadata metadata_;
  std::map<std::string, StoredTensor> tensors_;
};

// Writes float32 tensors one at a time, so that only one need be in memory.
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    std::vector<int64_t> shape;
  };

  // `finish` may change the metadata's values, but not their lengths.
  SafetensorsWriter(const fs::path& path, std::vector<Entry> entries, const SafetensorsMetadata& metadata);

  // The entries' data, in their order.
  void append(std::string_view bytes);
  // Writes the header, syncs, and returns the header.
  std::string finish(const SafetensorsMetadata& metadata);

  int64_t size() const { return written_; }

 private:
  std::string header(const SafetensorsMetadata& metadata) const;

  File file_;
  std::vector<Entry> entries_;
  int64_t data_begin_;
  int64_t written_;
};

}  // namespace tlcoord
