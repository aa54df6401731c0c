#pragma once

#include <optional>
#include <string>

#include "common/base/files.h"
#include "worker/daemon/custody.h"

namespace tlcoord {

// The folder in which each uploaded job gets one of its own. The job's user makes that, so the worker needs
// no right to change owners, and never opens a job's files.
class WorkFolder {
 public:
  WorkFolder(fs::path path, const Custody& custody) : path_(std::move(path)), custody_(custody) {}

  // Makes it, at first use. Throws an InputError if it is another user's.
  void ensure_exists();
  // Deletes, in the background, the folders of that cluster's jobs with a lower number.
  void remove_before(const std::string& cluster, int64_t job_number) const;

 private:
  fs::path path_;
  const Custody& custody_;
  std::optional<File> lock_;  // keeps systemd-tmpfiles away
};

}  // namespace tlcoord
