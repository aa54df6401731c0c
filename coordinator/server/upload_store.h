#pragma once

#include <functional>
#include <set>

#include "common/base/files.h"
#include "coordinator/server/coordinator.h"

namespace tlcoord {

// The archives of uploaded jobs. An owner's equal archives are stored once. Owners share none, so that
// knowing a digest opens nobody else's code. Safe from any thread.
class UploadStore {
 public:
  UploadStore(fs::path folder, Coordinator& coordinator);

  // Whether the archive is there. It then stays long enough for a job to be submitted with it.
  bool keep(const std::string& owner, const std::string& digest) const;
  // `receive` returns the archive part by part, and then nothing. Throws an InputError for a bad archive, and
  // if the owner has too many.
  void store(const std::string& owner, const std::string& digest,
             const std::function<std::optional<std::string>()>& receive);
  fs::path path_of(const std::string& owner, const std::string& digest) const;

  // Deletes the archives that no unfinished job uses, and that have not been asked for in that long.
  void tidy(Milliseconds unused_for);

 private:
  int64_t bytes_of(const std::string& owner) const;

  fs::path folder_;
  Coordinator& coordinator_;
};

}  // namespace tlcoord
