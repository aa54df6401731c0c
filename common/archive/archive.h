#pragma once

#include <functional>
#include <string>

#include "common/base/files.h"
#include "proto/session.proto.h"

namespace tlcoord {

// Files as a stream of FilePieces, and the archive of an upload: a header, and then those pieces as frames.

inline constexpr int64_t kMaxUploadBytes = 256 << 20;
inline constexpr int64_t kMaxUploadFiles = 50'000;

using TakePiece = std::function<void(const v1::FilePiece&)>;

// Reads the file or symbolic link `root / path`, with its time and permissions if `is_exact`. Anything else,
// or a file that has gone, gives no piece.
void read_as_pieces(const fs::path& root, const std::string& path, bool is_exact, const TakePiece& take);

// Throws an InputError unless the path is relative, stays inside its folder, and has at most 64 parts and
// 4,096 bytes.
void check_relative_path(const std::string& path);

// Of these paths under `root`. The same files give the same bytes.
std::string make_archive(const fs::path& root, std::vector<std::string> paths);

// An archive is untrusted. This throws an InputError for one that is damaged, is past the limits, has a bad
// path, or names a path twice or as both a file and a folder.
void read_archive(std::string_view archive, const TakePiece& take);

// SHA-256, in hex.
std::string digest_of(std::string_view bytes);

}  // namespace tlcoord
