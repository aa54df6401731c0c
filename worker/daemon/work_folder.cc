#include "worker/daemon/work_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {

void WorkFolder::ensure_exists() {
  make_folders(path_);
  File folder(path_, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
  struct stat status {};
  if (fstat(folder.fd(), &status) != 0 || status.st_uid != geteuid())
    throw InputError("{} belongs to another user; give the worker another --work-dir", path_.string());
  // Under a worker that is root, every user may add a folder, and none may list or remove those of others.
  fchmod(folder.fd(), geteuid() == 0 ? 01733 : 0700);
  flock(folder.fd(), LOCK_SH | LOCK_NB);
  lock_ = std::move(folder);
}

void WorkFolder::remove_before(const std::string& cluster, int64_t job_number) const {
  try {
    for (const std::string& name : list_folder(path_)) {
      const std::vector<std::string> parts = split(name, '.');  // CLUSTER.job-12.KEY
      struct stat status {};
      if (parts.size() != 3 || parts[0] != cluster || lstat((path_ / name).c_str(), &status) != 0) continue;
      if (parse_integer(split(parts[1], '-').back()).value_or(job_number) >= job_number) continue;
      Launch launch{.arguments = {"/bin/rm", "-rf", "--", path_ / name}};
      custody_.enrol(launch, "");
      launch.account = status.st_uid == geteuid() ? std::nullopt : std::optional(find_account(status.st_uid));
      spawn(launch);
    }
  } catch (const Error& error) {
    log::warning("old jobs' folders are not removed: {}", error.what());
  }
}

}  // namespace tlcoord
