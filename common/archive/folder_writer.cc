#include "common/archive/folder_writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/archive/archive.h"
#include "common/base/hash.h"

namespace tlcoord {
namespace {

constexpr int64_t kNsPerSecond = 1'000'000'000;

// The umask still applies.
mode_t permissions_of(const v1::FilePiece& piece) {
  if (piece.has_permissions()) return piece.permissions() & ACCESSPERMS;
  return piece.is_executable() ? 0777 : 0666;
}

File open_root(const fs::path& root) {
  make_folders(root);
  return {root, O_RDONLY | O_DIRECTORY};
}

}  // namespace

FolderWriter::FolderWriter(const fs::path& root) : root_(open_root(root)) {}

FolderWriter::~FolderWriter() {
  if (draft_) unlinkat(draft_->folder.get(), draft_->name.c_str(), 0);
}

Descriptor FolderWriter::open_folder_of(const fs::path& path) const {
  Descriptor folder(openat(root_.fd(), ".", O_PATH | O_CLOEXEC));
  for (const fs::path& part : path.parent_path()) {
    if (mkdirat(folder.get(), part.c_str(), 0777) != 0 && errno != EEXIST)
      throw FileError("make the folder of", root_.path() / path, errno);
    folder = Descriptor(openat(folder.get(), part.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (!folder.is_open()) throw FileError("enter the folder of", root_.path() / path, errno);
  }
  return folder;
}

// With the folders that this leaves empty, since a file may come in their place.
void FolderWriter::remove(fs::path path) const {
  for (int flags = 0;
       !path.empty() && unlinkat(open_folder_of(path).get(), path.filename().c_str(), flags) == 0;
       path = path.parent_path())
    flags = AT_REMOVEDIR;
}

void FolderWriter::add(const v1::FilePiece& piece) {
  if (!piece.path().empty() || !draft_ || !draft_->file) {
    finish();
    check_relative_path(piece.path());
    if (piece.is_folder()) {
      open_folder_of(fs::path(piece.path()) / "");
      return;
    }
    if (piece.is_deleted()) return remove(piece.path());
    Draft& draft = draft_.emplace(
        Draft{open_folder_of(piece.path()), piece.path(), kDraftPrefix + random_hex(1), piece.modified_ns()});
    if (!piece.link_target().empty()) {
      if (symlinkat(piece.link_target().c_str(), draft.folder.get(), draft.name.c_str()) != 0)
        throw FileError("create", root_.path() / draft.path, errno);
      return;
    }
    Descriptor file(openat(draft.folder.get(), draft.name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                           permissions_of(piece)));
    if (!file.is_open()) throw FileError("create", root_.path() / draft.path, errno);
    draft.file = File::adopt(std::move(file), root_.path() / draft.path);
  }
  draft_->file->write(piece.data());
}

void FolderWriter::finish() {
  if (!draft_) return;
  const int folder = draft_->folder.get();
  const fs::path name = draft_->path.filename();
  const timespec modified{draft_->modified_ns / kNsPerSecond, draft_->modified_ns % kNsPerSecond};
  if (draft_->modified_ns != 0)
    utimensat(folder, draft_->name.c_str(), std::array{modified, modified}.data(), AT_SYMLINK_NOFOLLOW);
  if (renameat(folder, draft_->name.c_str(), folder, name.c_str()) != 0)
    throw FileError("write", root_.path() / draft_->path, errno);
  draft_.reset();
}

}  // namespace tlcoord
