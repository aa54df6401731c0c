#pragma once

#include <string>

#include "common/base/files.h"
#include "common/base/json.h"

namespace tlcoord::test {

fs::path source_path(const std::string& relative);
inline fs::path golden(const std::string& name) { return source_path("tests/golden") / name; }

// A number from the environment.
int64_t setting(const char* name, int64_t fallback);

inline std::string contents(const fs::path& path) { return read_file(path, 1 << 30); }
inline Json json_in(const fs::path& path) { return Json::parse(contents(path)); }

// A folder for one test.
class Scratch {
 public:
  const fs::path& path() const { return folder_.path(); }
  fs::path operator/(const std::string& name) const { return path() / name; }

  fs::path write(const std::string& name, std::string_view bytes) const {
    make_folders((path() / name).parent_path());
    File::create(path() / name).write(bytes);
    return path() / name;
  }

  fs::path copy(const fs::path& from, const std::string& name) const {
    fs::copy(from, path() / name, fs::copy_options::recursive);
    return path() / name;
  }

 private:
  TemporaryFolder folder_{"tlcoord-test"};
};

inline void flip_bit(const fs::path& path, int64_t offset) {
  File file(path, O_RDWR);
  file.write_at(offset, std::string(1, static_cast<char>(file.read_at(offset, 1).at(0) ^ 1)));
}

}  // namespace tlcoord::test
