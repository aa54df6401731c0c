#include "coordinator/cli/upload.h"

#include "common/archive/archive.h"
#include "common/base/process.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "coordinator/cli/text_output.h"
#include "proto/job.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/upload.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kLargestEntriesNamed = 3;

// What git tracks under `root / prefix`, and what it would add. Outside a repository, .gitignore files still
// count.
void list_files(const fs::path& root, const fs::path& prefix, std::vector<std::string>& paths) {
  const TemporaryFolder empty_repository("tlcoord-git");
  std::vector<std::string> command = {"git", "-C", root / prefix};
  // A folder that its repository ignores is no part of that repository.
  const bool is_in_repository =
      run_program({"git", "-C", root / prefix, "check-ignore", "--quiet", "--no-index", "."}).status == 1 ||
      path_exists(root / prefix / ".git");
  if (!is_in_repository) {
    run_program({"git", "init", "--quiet", "--bare", empty_repository.path()});
    command.insert(command.end(), {"--git-dir", empty_repository.path(), "--work-tree", "."});
  }
  command.insert(command.end(), {"ls-files", "-z", "--cached", "--others", "--exclude-standard"});
  const ProgramResult listing = run_program(command);
  if (listing.status != 0)
    throw JobError("upload", "git cannot list the files of {}: {}", (root / prefix).string(),
                   one_line(trim(listing.errors)));
  for (const std::string& name : split(listing.output, '\0')) {
    if (name.empty()) continue;
    if (!fs::is_directory(fs::symlink_status(root / prefix / name))) {
      paths.push_back(prefix / name);
    } else if (path_exists(root / prefix / name /
                           ".git")) {  // a submodule, or another repository within this one
      list_files(root, prefix / name, paths);
    }
  }
}

void refuse_if_too_large(const fs::path& root, const std::vector<std::string>& paths) {
  constexpr int64_t kBytesBesideContent = 32;
  struct Size {
    int64_t bytes = 0;
    int64_t files = 0;
  };
  std::map<std::string, Size> by_entry;
  int64_t total = 0;
  for (const std::string& path : paths) {
    const bool is_file = fs::is_regular_file(fs::symlink_status(root / path));
    const int64_t bytes = (is_file ? static_cast<int64_t>(fs::file_size(root / path)) : 0) +
                          std::ssize(path) + kBytesBesideContent;
    Size& size = by_entry[path.substr(0, path.find('/'))];
    size = {size.bytes + bytes, size.files + 1};
    total += bytes;
  }
  if (total <= kMaxUploadBytes && std::ssize(paths) <= kMaxUploadFiles) return;

  std::vector<std::pair<std::string, Size>> entries(by_entry.begin(), by_entry.end());
  std::ranges::sort(entries, std::greater(), [&](const auto& entry) {
    return total > kMaxUploadBytes ? entry.second.bytes : entry.second.files;
  });
  entries.resize(std::min(entries.size(), kLargestEntriesNamed));
  std::vector<std::string> largest;
  for (const auto& [name, size] : entries)
    largest.push_back(
        fmt::format("{} ({}, {})", one_line(name), format_size(size.bytes), count_of(size.files, "file")));
  throw JobError("upload",
                 "{} has {} in {}, and an upload may have {} in {} files. The largest parts are {}; list "
                 "what the job does not need in .gitignore",
                 root.string(), format_size(total), count_of(std::ssize(paths), "file"),
                 format_size(kMaxUploadBytes), format_count(kMaxUploadFiles), join(largest, ", "));
}

}  // namespace

Uploader::Uploader(Client& client, const std::vector<const v1::Job*>& jobs) : client_(client) {
  for (const v1::Job* job : jobs) outputs_.emplace_back(job->output());
}

void Uploader::upload(v1::Job& job) {
  if (!job.has_upload()) return;
  const fs::path root = job.command().workdir();
  std::string& digest = digests_[root];
  if (digest.empty()) {
    if (!fs::is_directory(root))
      throw JobError("workdir", "the workdir, {}, is no folder on this machine, so it cannot be uploaded",
                     root.string());
    std::vector<std::string> paths;
    list_files(root, "", paths);
    std::erase_if(paths, [&](const std::string& path) {
      const auto is_in = [&](const fs::path& output) {
        return !is_within(root, output) && is_within(root / path, output);
      };
      return std::ranges::any_of(outputs_, is_in);
    });
    refuse_if_too_large(root, paths);
    const std::string archive = make_archive(root, paths);
    digest = digest_of(archive);
    if (client_.upload(digest, archive))
      show_notice(fmt::format("uploaded {} ({}) from {}", count_of(std::ssize(paths), "file"),
                              format_size(std::ssize(archive)), root.string()));
  }
  job.mutable_upload()->set_digest(digest);
}

void leave_out_cluster_keys(v1::Job& job) {
  if (job.has_upload()) show_notice("upload does not apply without a cluster; the job runs in its workdir");
  if (!job.after().empty()) show_notice("after does not apply without a cluster; the job starts now");
  job.clear_upload();
  job.clear_after();
}

}  // namespace tlcoord
