#include "coordinator/cli/ssh/release.h"

#include <set>

#include "common/base/hash.h"
#include "common/base/host.h"
#include "common/base/process.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

const std::vector<std::string> kPrograms = {"tlcoord", "tlworker", "tlrank", "tlkeeper"};
// The C and C++ runtimes must be the host's own, which its GPU driver also uses.
const std::set<std::string> kHostsOwn = {"libc",       "libm",      "libdl",     "librt",
                                         "libpthread", "libresolv", "libstdc++", "libgcc_s"};

}  // namespace

Release::Release() {
  const fs::path prefix = sibling_program("tlcoord").parent_path().parent_path();
  for (const std::string& name : kPrograms) files_[fs::path("bin") / name] = sibling_program(name);
  for (const char* name :
       {"lib/libtlcoord_cuda.so", "share/tlcoord/setup-python", "share/tlcoord/manage-node"}) {
    if (path_exists(prefix / name)) files_[name] = prefix / name;
  }
  add_tree(python_folder(), "share/tlcoord/python");
  add_tree(prefix / "lib/tlcoord", "lib/tlcoord");
  // A wheel and a tarball bring their libraries in that folder.
  if (std::ranges::none_of(files_, [](const auto& file) { return is_within(file.first, "lib/tlcoord"); }))
    add_system_libraries();

  uint64_t sum = 0;
  for (const auto& [place, source] : files_)
    sum = checksum(MappedFile(source).bytes(), checksum(place.native(), sum));
  id_ = to_hex(sum);
}

void Release::add_tree(const fs::path& from, const fs::path& to) {
  for (const std::string& name : list_folder(from)) {
    if (name == "__pycache__" || name == "venv") continue;
    if (fs::is_directory(from / name)) {
      add_tree(from / name, to / name);
    } else {
      files_[to / name] = from / name;
    }
  }
}

void Release::add_system_libraries() {
  std::vector<std::string> command = {"ldd"};
  for (const std::string& name : kPrograms) command.push_back(sibling_program(name));
  for (const std::string& line : split(run_program(command).output, '\n')) {
    const std::vector<std::string> words = split(trim(line), ' ');  // NAME => PATH (ADDRESS)
    if (words.size() == 4 && words[1] == "=>" &&
        !kHostsOwn.contains(words[0].substr(0, words[0].find(".so"))))
      files_[fs::path("lib/system") / words[0]] = words[2];
  }
}

fs::path Release::tarball() {
  const std::lock_guard lock(mutex_);
  fs::path tarball = folder_.path() / "release.tar.gz";
  if (path_exists(tarball)) return tarball;
  const fs::path tree = folder_.path() / "tree";
  make_folders(tree / "lib/tlcoord");
  for (const auto& [place, source] : files_) {
    make_folders((tree / place).parent_path());
    fs::create_symlink(source, tree / place);
  }
  const ProgramResult result =
      run_program({"tar", "--create", "--dereference", "--use-compress-program=gzip -1", "--file", tarball,
                   "--directory", tree, "."});
  if (result.status == 0) return tarball;
  fs::remove(tarball);
  fs::remove_all(tree);
  throw Error("cannot pack the programs: {}", trim(result.errors));
}

}  // namespace tlcoord
