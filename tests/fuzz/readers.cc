#include "tests/fuzz/readers.h"

#include "common/base/error.h"
namespace tlcoord::test {

fs::path write_input(const char* name, std::string_view bytes) {
  static const TemporaryFolder folder("tlcoord-fuzz");
  File::create(folder.path() / name).write(bytes);
  return folder.path() / name;
}

bool feed(const std::string& reader, std::string_view bytes) {
  static const Readers readers = [] {
    Readers all = readers_of_user_input();
    all.merge(readers_of_stored_state());
    return all;
  }();
  try {
    readers.at(reader)(bytes);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace tlcoord::test
