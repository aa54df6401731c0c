// tlcoord download
#include <set>

#include "common/archive/archive.h"
#include "common/archive/folder_writer.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/text_output.h"

namespace tlcoord {
namespace {

bool are_alike(const fs::path& first, const fs::path& second) {
  if (fs::is_symlink(first) != fs::is_symlink(second)) return false;
  if (fs::is_symlink(first)) return fs::read_symlink(first) == fs::read_symlink(second);
  return MappedFile(first).bytes() == MappedFile(second).bytes();
}

// Puts the files of several nodes into one folder. Where a path is taken, a later node's file gets a suffix.
class Collector {
 public:
  explicit Collector(fs::path folder) : folder_(std::move(folder)) {}

  void take(const v1::SessionData& data) {
    if (data.has_notice()) show_notice(data.notice());
    if (data.has_from_node()) {
      suffix_ = ".from-" + data.from_node();
      std::ranges::replace(suffix_, '/', '_');
    }
    if (data.has_end()) finish();
    if (!data.has_file() || data.file().is_deleted()) return;
    if (!writer_) writer_.emplace(folder_);
    v1::FilePiece piece = data.file();
    if (!piece.path().empty() && !piece.is_folder()) {
      std::string path = piece.path();
      while (!paths_.insert(path).second) path += suffix_;
      if (path != piece.path()) twins_.emplace_back(piece.path(), path);
      piece.set_path(path);
    }
    writer_->add(piece);
    bytes_ += std::ssize(piece.data());
  }

  void finish() {
    if (writer_) writer_->finish();
    for (const auto& [first, second] : std::exchange(twins_, {})) {
      if (are_alike(folder_ / first, folder_ / second)) {
        bytes_ -=
            fs::is_symlink(folder_ / second) ? 0 : static_cast<int64_t>(fs::file_size(folder_ / second));
        fs::remove(folder_ / second);
        paths_.erase(second);
      } else {
        show_notice(fmt::format("several nodes wrote {}; another version is in {}", first, second));
      }
    }
  }

  int64_t files() const { return std::ssize(paths_); }
  int64_t bytes() const { return bytes_; }

 private:
  fs::path folder_;
  std::optional<FolderWriter> writer_;
  std::string suffix_;
  std::set<std::string> paths_;
  std::vector<std::pair<std::string, std::string>> twins_;
  int64_t bytes_ = 0;
};

// As a path under the workdir. It may be given as `status` shows the output.
std::string path_in_job(const std::string& given, const v1::JobStatus& job) {
  fs::path path = fs::path(given).lexically_normal();
  if (path.is_absolute() && is_within(path, job.workdir())) path = path.lexically_relative(job.workdir());
  if (!path.has_filename()) path = path.parent_path();
  if (given.empty() || path == ".") return "";
  try {
    check_relative_path(path);
  } catch (const InputError& error) {
    throw InputError("{}. PATH says which of the job's files to fetch, and --to where they go", error.what());
  }
  return path;
}

}  // namespace

ExitStatus download_command(const Arguments& arguments) {
  Client client(client_access(arguments));
  const v1::JobStatus job = client.status(arguments.job);
  v1::SessionOrders orders;
  orders.mutable_attempt()->set_job(job.id());
  orders.mutable_download()->set_path(path_in_job(arguments.path, job));
  const fs::path folder = arguments.folder.empty() ? job.id() : arguments.folder;
  Collector collector(folder);
  client.download(orders, std::bind_front(&Collector::take, &collector));
  collector.finish();
  if (collector.files() > 0) {
    show_result(fmt::format("downloaded {} ({}) to {}\n", count_of(collector.files(), "file"),
                            format_size(collector.bytes()), folder.string()));
  } else if (orders.download().path().empty()) {
    show_result(fmt::format("{} has written nothing in its folder\n", job.id()));
  } else {
    throw InputError(
        "{} has written nothing at '{}'. PATH says which of the job's files to fetch, and --to where they go",
        job.id(), arguments.path);
  }
  return kExitOk;
}

}  // namespace tlcoord
