#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/base/files.h"

namespace tlcoord {

// The cgroup of one rank that has a memory limit. It is removed with this object.
class RankCgroup {
 public:
  explicit RankCgroup(fs::path folder);
  RankCgroup(const RankCgroup&) = delete;
  RankCgroup& operator=(const RankCgroup&) = delete;
  ~RankCgroup();

  int members() const { return members_.fd(); }  // its cgroup.procs
  void limit_memory(int64_t bytes) const;
  // Whether the kernel has killed a process there for passing the limit.
  bool has_passed_limit() const;

 private:
  fs::path folder_;
  File members_;
};

// The cgroups (version 2) of a worker's processes, under one that systemd has delegated to it.
class Cgroups {
 public:
  // Their names start with `name`.
  explicit Cgroups(std::string name);
  ~Cgroups();

  // Kills every process in them, and returns whether any is still there.
  bool kill_all() const;
  // The cgroup.procs for processes without a limit, or -1 if no cgroup is delegated.
  int common_members() const { return common_members_ ? common_members_->fd() : -1; }
  // Null unless the memory controller is delegated.
  std::shared_ptr<RankCgroup> make_for_rank();

 private:
  bool enable_memory_controller() const;

  std::string name_;
  fs::path root_;  // empty unless one is delegated
  std::optional<File> common_members_;
  std::optional<bool> has_memory_controller_;
};

// The number on the line of a kernel's file that starts with `key` and a space, or 0.
int64_t kernel_counter(const fs::path& path, const std::string& key);

}  // namespace tlcoord
