#include "coordinator/server/upload_store.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/archive/archive.h"
#include "common/base/units.h"
#include "proto/job.proto.h"
#include "proto/job/upload.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMostBytesOfAnOwner = int64_t{4} << 30;
constexpr int64_t kFreeBytesToLeave = 128 << 20;  // for the coordinator's state
constexpr Milliseconds kTimeToSubmit = std::chrono::minutes(5);

std::string prefix_for(const std::string& owner) { return digest_of(owner).substr(0, 32) + "-"; }

}  // namespace

UploadStore::UploadStore(fs::path folder, Coordinator& coordinator)
    : folder_(std::move(folder)), coordinator_(coordinator) {}

fs::path UploadStore::path_of(const std::string& owner, const std::string& digest) const {
  if (digest.size() != digest_of("").size() ||
      digest.find_first_not_of("0123456789abcdef") != std::string::npos)
    throw InputError(
        "an upload needs the SHA-256 of its archive; upgrade tlcoord where the job is submitted");
  return folder_ / (prefix_for(owner) + digest);
}

bool UploadStore::keep(const std::string& owner, const std::string& digest) const {
  return utimensat(AT_FDCWD, path_of(owner, digest).c_str(), nullptr, 0) == 0;
}

void UploadStore::store(const std::string& owner, const std::string& digest,
                        const std::function<std::optional<std::string>()>& receive) {
  make_folders(folder_);
  if (bytes_of(owner) >= kMostBytesOfAnOwner) tidy(kTimeToSubmit);
  if (bytes_of(owner) >= kMostBytesOfAnOwner)
    throw InputError("the uploads of your unfinished jobs have reached the limit of {}; wait for some to end",
                     format_size(kMostBytesOfAnOwner));
  const auto write = [&](File& draft) {
    while (const std::optional<std::string> part = receive()) {
      if (draft.size() + std::ssize(*part) > kMaxUploadBytes)
        throw InputError("the upload is over {}", format_size(kMaxUploadBytes));
      if (std::cmp_less(fs::space(folder_).available, kFreeBytesToLeave + std::ssize(*part)))
        throw Error("its disk has no room for the upload");
      draft.write(*part);
    }
    const MappedFile archive(draft.path());
    if (digest_of(archive.bytes()) != digest) throw InputError("the upload is damaged; submit the job again");
    read_archive(archive.bytes(), [](const v1::FilePiece& /*piece*/) {});
  };
  replace_file(path_of(owner, digest), write, 0600);
}

void UploadStore::tidy(Milliseconds unused_for) {
  const std::vector<std::string> names = list_folder(folder_);
  if (names.empty()) return;
  std::set<std::pair<std::string, std::string>> needed;
  coordinator_.read([&](const Cluster& cluster) {
    for (const auto& [sequence, job] : cluster.jobs()) {
      if (!job.is_over() && job.spec().has_upload())
        needed.emplace(job.record().owner(), job.spec().upload().digest());
    }
  });
  std::set<fs::path> kept;
  for (const auto& [owner, digest] : needed) kept.insert(path_of(owner, digest));
  for (const std::string& name : names) {
    std::error_code gone;
    const auto age = fs::file_time_type::clock::now() - fs::last_write_time(folder_ / name, gone);
    if (!gone && age > unused_for && !kept.contains(folder_ / name)) fs::remove(folder_ / name, gone);
  }
}

int64_t UploadStore::bytes_of(const std::string& owner) const {
  int64_t bytes = 0;
  for (const std::string& name : list_folder(folder_)) {
    struct stat status {};
    if (name.starts_with(prefix_for(owner)) && stat((folder_ / name).c_str(), &status) == 0)
      bytes += status.st_size;
  }
  return bytes;
}

}  // namespace tlcoord
