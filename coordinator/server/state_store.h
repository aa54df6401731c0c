#pragma once

#include <memory>

#include "common/base/files.h"
#include "coordinator/core/cluster.h"

struct sqlite3;

namespace tlcoord {

// The coordinator's SQLite database. `user_version` is its format's version.
class StateStore {
 public:
  explicit StateStore(fs::path path);

  // Begins a new term, and returns all that is stored.
  StoredCluster begin_term();

  // Writes the records that `effects` names, in one transaction that is durable on return.
  void save(const Cluster& cluster, const Effects& effects);

 private:
  class Statement;
  void execute(const char* sql);
  [[noreturn]] void fail() const;

  fs::path path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> database_;
};

}  // namespace tlcoord
