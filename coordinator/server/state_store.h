#pragma once

#include <memory>

#include "common/base/files.h"
#include "coordinator/core/cluster.h"

struct sqlite3;

namespace tlcoord {

inline constexpr const char* kStateFileName = "state.db";

// The coordinator's SQLite database. `user_version` is its format's version, and `application_id` marks a
// backup.
class StateStore {
 public:
  // It is safe beside a running coordinator.
  explicit StateStore(fs::path path);

  // All that is stored, but for the term.
  StoredCluster load();
  // Makes this the coordinator's own database, and returns the new term.
  int64_t begin_term();

  // Writes the records that `effects` names, in one transaction that is durable on return. The environment of
  // a job that has ended is then gone from the files.
  void save(const Cluster& cluster, const Effects& effects);

  // Writes a whole, consistent copy.
  void back_up(const fs::path& copy);

 private:
  class Statement;
  void write(const v1::JobRecord& record);
  void erase_old_secrets();
  void empty_write_ahead_log();
  int64_t integer(const char* sql);
  void execute(const char* sql);
  [[noreturn]] void fail() const;

  fs::path path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> database_;
  bool has_stale_pages_ = false;  // in the write-ahead log
};

}  // namespace tlcoord
