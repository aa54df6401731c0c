#include "worker/daemon/cgroups.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <fstream>

#include "common/base/hash.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

// The rest of the first line that starts with `prefix`, or "".
std::string value_in(const fs::path& path, std::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
  return "";
}

// The cgroup that systemd has delegated to this worker, if any. Write access alone does not show that: root
// can write to any cgroup, and a user to their terminal's.
fs::path delegated_cgroup() {
  const std::string own = value_in("/proc/self/cgroup", "0::/");
  for (const fs::path root : {"/sys/fs/cgroup", "/sys/fs/cgroup/unified"}) {
    fs::path folder = root / own;
    if (access((folder / "cgroup.kill").c_str(), F_OK) != 0 || access(folder.c_str(), W_OK) != 0) continue;
    const auto is_marked = [&](const char* name) { return getxattr(folder.c_str(), name, nullptr, 0) > 0; };
    if (is_marked("user.delegate") || is_marked("trusted.delegate")) return folder;
  }
  return {};
}

File make_cgroup(const fs::path& folder) {
  make_folders(folder);
  return {folder / "cgroup.procs", O_WRONLY};
}

}  // namespace

int64_t kernel_counter(const fs::path& path, const std::string& key) {
  return parse_integer(value_in(path, key + " ")).value_or(0);
}

RankCgroup::RankCgroup(fs::path folder) : folder_(std::move(folder)), members_(make_cgroup(folder_)) {
  // A kernel without swap lacks that file. With swap, a rank would crawl past its limit instead of failing.
  if (is_visible(folder_ / "memory.swap.max")) File(folder_ / "memory.swap.max", O_WRONLY).write("0");
}

RankCgroup::~RankCgroup() { rmdir(folder_.c_str()); }

void RankCgroup::limit_memory(int64_t bytes) const {
  File(folder_ / "memory.max", O_WRONLY).write(std::to_string(bytes));
}

bool RankCgroup::has_passed_limit() const {
  const fs::path events = folder_ / "memory.events";
  return kernel_counter(events, "oom") > 0 && kernel_counter(events, "oom_kill") > 0;
}

Cgroups::Cgroups(std::string name) : name_(std::move(name)), root_(delegated_cgroup()) {
  if (root_.empty() || (mkdir((root_ / name_).c_str(), 0755) != 0 && errno != EEXIST)) {
    root_.clear();
    return;
  }
  common_members_ = make_cgroup(root_ / name_);
  log::info("ranks run in the cgroup {}", (root_ / name_).string());
}

Cgroups::~Cgroups() {
  if (!root_.empty()) rmdir((root_ / name_).c_str());
}

bool Cgroups::kill_all() const {
  bool is_any_left = false;
  for (const std::string& name : root_.empty() ? std::vector<std::string>() : list_folder(root_)) {
    if (!name.starts_with(name_)) continue;
    File(root_ / name / "cgroup.kill", O_WRONLY).write("1");
    is_any_left |= kernel_counter(root_ / name / "cgroup.events", "populated") != 0;
    if (name != name_) rmdir((root_ / name).c_str());
  }
  return is_any_left;
}

// A cgroup that hands a controller to its children can hold no process itself, so the worker moves to a
// child.
bool Cgroups::enable_memory_controller() const {
  if (root_.empty() ||
      std::ranges::count(split(value_in(root_ / "cgroup.controllers", ""), ' '), "memory") == 0)
    return false;
  try {
    make_cgroup(root_ / "daemon").write("0");
    File(root_ / "cgroup.subtree_control", O_WRONLY).write("+memory");
    return true;
  } catch (const FileError& error) {
    log::warning("memory limits are enforced by polling, not by the cgroup: {}", error.what());
    return false;
  }
}

std::shared_ptr<RankCgroup> Cgroups::make_for_rank() {
  if (!has_memory_controller_) has_memory_controller_ = enable_memory_controller();
  if (!*has_memory_controller_) return nullptr;

  return std::make_shared<RankCgroup>(root_ / fmt::format("{}-{}", name_, random_hex(1)));
}

}  // namespace tlcoord
