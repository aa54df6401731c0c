#include "worker/keeper/file_sessions.h"

#include <sys/stat.h>
#include <unistd.h>
#include <map>

#include "common/archive/archive.h"
#include "common/archive/folder_writer.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

// Lists the upload's files as they were unpacked: a path and a stamp each, all ended by NULs. A folder that a
// save step has made, or whose unpacking was cut off, lacks it.
constexpr const char* kListName = ".tlcoord-upload";
constexpr int64_t kMaxListBytes = 256 << 20;

// Changes with anything that is done to the file. Empty if there is none.
std::string stamp_of(const fs::path& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) return "";
  return fmt::format("{} {} {} {}.{}", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

void require_own(const fs::path& folder) {
  struct stat status {};
  if (lstat(folder.c_str(), &status) != 0) throw FileError("enter", folder, errno);
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid())
    throw InputError("{} belongs to another user", folder.string());
}

// Up to the next `ends_input`.
void receive_files(RankChannel& worker, const TakePiece& take) {
  while (const std::optional<v1::ToRank> message = worker.receive()) {
    const v1::SessionData& data = message->session();
    if (data.has_end()) throw InputError("{}", data.end().error());
    if (data.has_ends_input()) return;
    if (data.has_file()) take(data.file());
  }
  throw AccessError("the session was cut off");
}

// Sends how a folder differs from its upload.
class Sender {
 public:
  Sender(const fs::path& folder, RankChannel& worker) : folder_(folder), worker_(worker) {
    const std::vector<std::string> words =
        split(path_exists(folder / kListName) ? read_file(folder / kListName, kMaxListBytes) : "", '\0');
    for (size_t index = 0; index + 1 < words.size(); index += 2) stamps_[words[index]] = words[index + 1];
  }

  void send_deletions() {
    for (const auto& [path, stamp] : stamps_) {
      if (!stamp_of(folder_ / path).empty() && !fs::is_directory(fs::symlink_status(folder_ / path)))
        continue;
      v1::FilePiece piece;
      piece.set_path(path);
      piece.set_is_deleted(true);
      send_piece(piece);
    }
  }

  void send(const fs::path& path) {
    const std::string name = path.filename();
    if (name == kListName || name == "__pycache__" || name.starts_with(kDraftPrefix)) return;
    if (!fs::is_directory(fs::symlink_status(folder_ / path))) {
      const bool is_as_uploaded = stamps_.contains(path) && stamps_.at(path) == stamp_of(folder_ / path);
      if (!is_as_uploaded) read_as_pieces(folder_, path, true, std::bind_front(&Sender::send_piece, this));
      return;
    }
    const std::vector<std::string> children = list_folder(folder_ / path);
    for (const std::string& child : children) send(path / child);
    if (!children.empty() || path.empty()) return;
    v1::FilePiece piece;
    piece.set_path(path);
    piece.set_is_folder(true);
    send_piece(piece);
  }

 private:
  void send_piece(const v1::FilePiece& piece) {
    v1::FromRank message;
    *message.mutable_session()->mutable_file() = piece;
    worker_.send(message);
    if (!worker_.is_open()) throw AccessError("the session was cut off");
  }

  const fs::path& folder_;
  RankChannel& worker_;
  std::map<std::string, std::string> stamps_;  // by path
};

}  // namespace

void unpack_folder(const fs::path& folder, RankChannel& worker) {
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) throw FileError("create", folder, errno);
  require_own(folder);
  chmod(folder.c_str(), 0700);
  FolderWriter writer(folder);
  const bool has_upload = path_exists(folder / kListName);
  std::vector<std::string> paths;
  receive_files(worker, [&](const v1::FilePiece& piece) {
    if (has_upload) return;
    if (!piece.path().empty()) paths.push_back(piece.path());
    writer.add(piece);
  });
  writer.finish();
  std::string list;
  for (const std::string& path : paths) list += path + '\0' + stamp_of(folder / path) + '\0';
  if (!has_upload) write_file_atomically(folder / kListName, list);

  receive_files(worker, std::bind_front(&FolderWriter::add, &writer));
  writer.finish();
}

void send_written_files(const fs::path& folder, const std::string& path, RankChannel& worker) {
  if (!path.empty()) check_relative_path(path);
  if (!path_exists(folder)) {
    v1::FromRank message;
    message.mutable_session()->set_notice(
        fmt::format("warning: the job's folder, {}, has been deleted", folder.string()));
    return worker.send(message);
  }
  require_own(folder);
  Sender sender(folder, worker);
  if (path.empty()) sender.send_deletions();
  sender.send(path);
}

}  // namespace tlcoord
