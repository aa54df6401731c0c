#pragma once

#include <optional>

#include "common/base/files.h"
#include "proto/session.proto.h"

namespace tlcoord {

// Starts the name of a file that is being written.
inline const std::string kDraftPrefix = ".tlcoord-draft-";

// Writes untrusted FilePieces into a folder. It follows no symbolic link, so nothing lands outside. A file
// appears under its name only once it is whole, and gets no more rights than to be read, written and run.
class FolderWriter {
 public:
  // Makes the folder if it is missing.
  explicit FolderWriter(const fs::path& root);
  FolderWriter(const FolderWriter&) = delete;
  FolderWriter& operator=(const FolderWriter&) = delete;
  ~FolderWriter();

  void add(const v1::FilePiece& piece);
  // Completes the last file, which is otherwise dropped.
  void finish();

 private:
  struct Draft {
    Descriptor folder;
    fs::path path;  // under the root
    std::string name;
    int64_t modified_ns = 0;
    std::optional<File> file;  // unless it is a link
  };

  Descriptor open_folder_of(const fs::path& path) const;
  void remove(fs::path path) const;

  File root_;

  std::optional<Draft> draft_;
};

}  // namespace tlcoord
