#pragma once

#include <memory>

#include "common/base/files.h"
#include "coordinator/core/cluster.h"

namespace SQLite {  // NOLINT(readability-identifier-naming)
class Database;
}

namespace tlcoord {

inline constexpr const char* kStateFileName = "state.db";

// The coordinator's SQLite database. `user_version` is its format's version, and `application_id` marks a
// backup. Every error names the file.
class StateStore {
 public:
  // Changes no record, so it is safe beside a running coordinator, even one of an older release.
  explicit StateStore(fs::path path);
  ~StateStore();

  // Returns all that is stored except the term. It first migrates an older format, in one transaction, so
  // only the coordinator that holds the state folder's lock may call it.
  StoredCluster load(Time now);
  // Makes this the coordinator's own database, and returns the new term.
  int64_t begin_term();

  // Writes the records that `effects` names, in one transaction that is durable on return. The environment of
  // a job that has ended is then gone from the files.
  void save(const Cluster& cluster, const Effects& effects);

  // Writes a complete, consistent copy, in the format that the database has.
  void back_up(const fs::path& copy);

 private:
  void migrate(Time now);
  void empty_write_ahead_log();

  fs::path path_;
  std::unique_ptr<SQLite::Database> database_;
  bool has_stale_pages_ = false;  // the write-ahead log may still hold an ended job's environment
};

}  // namespace tlcoord
