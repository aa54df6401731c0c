#include "worker/keeper/code_watch.h"

#include "common/base/hash.h"

namespace tlcoord {
namespace {

// The diff is reduced to its hash, since it may be large. Without GIT_OPTIONAL_LOCKS, git would write to the
// index.
constexpr const char* kAskGit = R"(
export GIT_OPTIONAL_LOCKS=0
git -c safe.directory='*' rev-parse --verify --quiet HEAD || exit 0
git -c safe.directory='*' diff-index --patch --full-index --no-ext-diff HEAD | cksum)";

bool is_in_repository(fs::path folder) {
  while (!is_visible(folder / ".git") && folder.has_relative_path()) folder = folder.parent_path();
  return is_visible(folder / ".git");
}

}  // namespace

CodeWatch::CodeWatch(const v1::Command& command) {
  for (const std::string& word : command.words()) {
    if (!word.ends_with(".py") && !word.ends_with(".sh")) continue;
    try {
      scripts_checksum_ = fingerprint(MappedFile(word).bytes(), scripts_checksum_);
    } catch (const InputError&) {
      continue;  // the word only looks like a script
    }
  }
  if (is_in_repository(command.workdir()))
    git_ = spawn({.arguments = {"/bin/sh", "-c", kAskGit}, .output = output_.fd()});
}

void CodeWatch::note_exit(const ChildExit& exit) {
  if (exit.pid != git_) return;
  git_ = 0;
  has_version_ = exit.signal == 0 && exit.code == 0;
}

std::optional<v1::CodeVersion> CodeWatch::take() {
  if (is_pending() || !std::exchange(has_version_, false)) return std::nullopt;
  const std::string lines = output_.read_at(0, 1024);
  v1::CodeVersion version;
  version.set_commit(lines.substr(0, lines.find_first_not_of("0123456789abcdef")));
  version.set_has_local_changes(!lines.empty() && !lines.ends_with(" 0\n"));  // cksum's count of bytes
  version.set_checksum(checksum(lines, scripts_checksum_));
  return version;
}

}  // namespace tlcoord
