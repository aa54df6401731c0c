#include "common/archive/archive.h"

#include <fmt/format.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <set>

#include "common/base/frames.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

constexpr std::string_view kHeader = "tlcoord upload 1\n";
constexpr int64_t kPieceBytes = 1 << 20;
constexpr size_t kMaxPathBytes = 4096;
constexpr size_t kMaxPathParts = 64;

v1::FilePiece take_piece(std::string_view& rest) {
  uint32_t length = 0;
  rest.copy(reinterpret_cast<char*>(&length), sizeof length);
  v1::FilePiece piece;
  if (rest.size() < sizeof length + length ||
      !piece.ParseFromArray(rest.data() + sizeof length, static_cast<int>(length)))
    throw InputError("the upload is damaged; submit the job again");
  rest.remove_prefix(sizeof length + length);
  return piece;
}

class PathSet {
 public:
  void add(const std::string& path) {
    check_relative_path(path);
    bool clashes = folders_.contains(path) || !files_.insert(path).second;
    for (size_t slash = path.find('/'); slash != std::string::npos; slash = path.find('/', slash + 1)) {
      clashes |= files_.contains(path.substr(0, slash));
      folders_.insert(path.substr(0, slash));
    }
    if (clashes) throw InputError("the upload has '{}' twice, or under a file or link", one_line(path));
    if (std::ssize(files_) > kMaxUploadFiles || std::ssize(folders_) > kMaxUploadFiles)
      throw InputError("the upload has over {} files or folders", format_count(kMaxUploadFiles));
  }

 private:
  std::set<std::string> files_;
  std::set<std::string> folders_;
};

}  // namespace

void read_as_pieces(const fs::path& root, const std::string& path, bool is_exact, const TakePiece& take) {
  struct stat status {};
  if (lstat((root / path).c_str(), &status) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return;
    throw FileError("read", root / path, errno);
  }
  v1::FilePiece piece;
  piece.set_path(path);
  if (is_exact) {
    piece.set_modified_ns(status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec);
    piece.set_permissions(status.st_mode & ACCESSPERMS);
  }
  if (S_ISLNK(status.st_mode)) {
    piece.set_link_target(fs::read_symlink(root / path));
    return take(piece);
  }
  if (!S_ISREG(status.st_mode)) return;
  piece.set_is_executable((status.st_mode & S_IXUSR) != 0);
  const File file = File::open_to_read(root / path);
  for (int64_t offset = 0; offset == 0 || offset < status.st_size; offset += kPieceBytes) {
    piece.set_data(file.read_at(offset, std::min(kPieceBytes, status.st_size - offset)));
    take(piece);
    piece.Clear();
  }
}

void check_relative_path(const std::string& path) {
  const std::vector<std::string> parts = split(std::string_view(path).substr(0, kMaxPathBytes), '/');
  const auto is_name = [](const std::string& part) {
    return !part.empty() && part != "." && part != ".." && part.find('\0') == std::string::npos;
  };
  if (path.size() > kMaxPathBytes || parts.size() > kMaxPathParts || !std::ranges::all_of(parts, is_name))
    throw InputError("'{}' is not a path inside the job's folder", one_line(path.substr(0, 200)));
}

std::string make_archive(const fs::path& root, std::vector<std::string> paths) {
  std::ranges::sort(paths);
  paths.erase(std::unique(paths.begin(), paths.end()), paths.end());
  std::string archive(kHeader);
  for (const std::string& path : paths)
    read_as_pieces(root, path, false,
                   [&](const v1::FilePiece& piece) { archive += make_frame(piece.SerializeAsString()); });
  return archive;
}

void read_archive(std::string_view archive, const TakePiece& take) {
  if (!archive.starts_with(kHeader))
    throw InputError("the upload is not in format version 1; upgrade the coordinator");
  if (std::ssize(archive) > kMaxUploadBytes)
    throw InputError("the upload is over {}", format_size(kMaxUploadBytes));
  PathSet paths;
  bool is_in_file = false;
  for (std::string_view rest = archive.substr(kHeader.size()); !rest.empty();) {
    const v1::FilePiece piece = take_piece(rest);
    const bool is_link = !piece.link_target().empty();
    if (!piece.path().empty() || !is_in_file) paths.add(piece.path());
    is_in_file = !is_link;
    if (piece.is_folder() || piece.is_deleted() || std::ssize(piece.data()) > kPieceBytes ||
        piece.link_target().size() > kMaxPathBytes ||
        (is_link && (piece.path().empty() || !piece.data().empty())))
      throw InputError("the upload is damaged; submit the job again");

    take(piece);
  }
}

std::string digest_of(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace tlcoord
