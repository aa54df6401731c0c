#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/base/dtype.h"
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

// A file's header, checked against its size.
struct SafetensorsIndex {
  struct Entry {
    std::string dtype;
    std::vector<int64_t> shape;
    Range extent;  // in the file
  };

  // `read` gives any of the file's bytes.
  SafetensorsIndex(const fs::path& path, int64_t size, const std::function<std::string(Range)>& read);

  std::string header;
  SafetensorsMetadata metadata;
  std::map<std::string, Entry> entries;
};

// A mapped file.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(fs::path path);

  const fs::path& path() const { return path_; }
  const MappedFile& file() const { return file_; }

  const SafetensorsMetadata& metadata() const { return metadata_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

 private:
  fs::path path_;
  MappedFile file_;

  SafetensorsMetadata metadata_;
  std::map<std::string, StoredTensor> tensors_;
};

// "F32", "BF16" or "F16".
const char* safetensors_name_of(DType dtype);

// A tensor that is to be written.
struct SafetensorsEntry {
  std::string name;
  std::vector<int64_t> shape;
  DType dtype = DType::kFloat32;

  int64_t bytes() const;
};

// What comes before the data of these tensors: the header's length, then the header. Spaces fill it up to a
// multiple of `multiple` bytes.
std::string safetensors_prefix(const std::vector<SafetensorsEntry>& entries,
                               const SafetensorsMetadata& metadata, int64_t multiple = 8);

}  // namespace tlcoord
