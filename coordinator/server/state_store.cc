#include "coordinator/server/state_store.h"

#include <sqlite3.h>

#include "common/base/hash.h"

namespace tlcoord {
namespace {

constexpr int kVersion = 1;
constexpr int kBusyTimeoutMs = 5000;
constexpr std::string_view kBackupMark = "TLBK";
constexpr const char* kMarkAsBackup = "PRAGMA application_id = 0x544C424B";
constexpr int kMarkOffset = 68;

constexpr const char* kSchema = R"(
  CREATE TABLE cluster (id TEXT NOT NULL, term INTEGER NOT NULL);
  CREATE TABLE jobs (sequence INTEGER PRIMARY KEY, record BLOB NOT NULL);  -- JobRecord
  CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);        -- NodeRecord
  PRAGMA user_version = 1;
)";

bool is_backup(const fs::path& path) {
  return File::open_to_read(path).read_at(kMarkOffset, kBackupMark.size()) == kBackupMark;
}

}  // namespace

class StateStore::Statement {
 public:
  Statement(const StateStore& store, const char* sql) : store_(store) {
    check(sqlite3_prepare_v2(store.database_.get(), sql, -1, &statement_, nullptr) == SQLITE_OK);
  }
  Statement(const Statement&) = delete;
  Statement& operator=(const Statement&) = delete;
  ~Statement() { sqlite3_finalize(statement_); }

  Statement& bind(int64_t value) {
    return check(sqlite3_bind_int64(statement_, ++bound_, value) == SQLITE_OK);
  }
  Statement& bind(const std::string& text) {
    return check(sqlite3_bind_text64(statement_, ++bound_, text.data(), text.size(), SQLITE_TRANSIENT,
                                     SQLITE_UTF8) == SQLITE_OK);
  }
  Statement& bind(const google::protobuf::Message& record) {
    const std::string bytes = record.SerializeAsString();
    return check(sqlite3_bind_blob64(statement_, ++bound_, bytes.data(), bytes.size(), SQLITE_TRANSIENT) ==
                 SQLITE_OK);
  }

  // True while there is a row.
  bool step() {
    const int status = sqlite3_step(statement_);
    check(status == SQLITE_ROW || status == SQLITE_DONE);
    return status == SQLITE_ROW;
  }

  int64_t integer(int column) const { return sqlite3_column_int64(statement_, column); }
  std::string bytes(int column) const {
    const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
    return {data, data + sqlite3_column_bytes(statement_, column)};
  }

  template <typename Record>
  std::vector<Record> records() {
    std::vector<Record> all;
    while (step()) {
      if (!all.emplace_back().ParseFromString(bytes(0)))
        throw InputError("{}: a record is damaged; restore the file from a backup", store_.path_.string());
    }
    return all;
  }

 private:
  Statement& check(bool ok) {
    if (!ok) store_.fail();
    return *this;
  }

  const StateStore& store_;
  sqlite3_stmt* statement_ = nullptr;
  int bound_ = 0;
};

StateStore::StateStore(fs::path path) : path_(std::move(path)), database_(nullptr, sqlite3_close) {
  File(path_, O_RDWR | O_CREAT, 0600).sync();  // jobs' environments may hold secrets
  // The log of the database that a backup has replaced would damage it.
  if (is_backup(path_)) fs::remove(path_.string() + "-wal");
  sqlite3* opened = nullptr;
  const int status = sqlite3_open(path_.c_str(), &opened);
  database_.reset(opened);
  if (status != SQLITE_OK) fail();
  sqlite3_busy_timeout(opened, kBusyTimeoutMs);

  const int64_t version = integer("PRAGMA user_version");
  if (version > kVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord",
                     path_.string(), version, kVersion);
  }
  execute("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON");
  if (version == 0) {
    execute("BEGIN");
    execute(kSchema);
    Statement(*this, "INSERT INTO cluster VALUES (?, 0)").bind(random_hex(1)).step();
    execute("COMMIT");
  }
}

StoredCluster StateStore::load() {
  erase_old_secrets();
  Statement cluster(*this, "SELECT id FROM cluster");
  if (!cluster.step())
    throw InputError("{}: the cluster's id is missing; restore the file from a backup", path_.string());
  return {.id = cluster.bytes(0),
          .jobs = Statement(*this, "SELECT record FROM jobs ORDER BY sequence").records<v1::JobRecord>(),
          .nodes = Statement(*this, "SELECT record FROM nodes").records<v1::NodeRecord>(),
          .is_restored = integer("PRAGMA application_id") != 0};
}

// Of jobs that ended under a release that kept them.
void StateStore::erase_old_secrets() {
  std::vector<v1::JobRecord> records = Statement(*this, "SELECT record FROM jobs").records<v1::JobRecord>();
  std::erase_if(records, [](const v1::JobRecord& record) {
    return !is_final(record.state()) || record.job().env().empty();
  });
  if (records.empty()) return;
  execute("BEGIN");
  for (v1::JobRecord& record : records) {
    forget_secrets(record);
    write(record);
  }
  execute("COMMIT; VACUUM");
}

int64_t StateStore::begin_term() {
  execute("UPDATE cluster SET term = term + 1; PRAGMA application_id = 0; PRAGMA journal_mode = WAL");
  empty_write_ahead_log();
  return integer("SELECT term FROM cluster");
}

void StateStore::write(const v1::JobRecord& record) {
  Statement(*this, "REPLACE INTO jobs VALUES (?, ?)").bind(record.sequence()).bind(record).step();
}

void StateStore::save(const Cluster& cluster, const Effects& effects) {
  if (!effects.store_jobs.empty() || !effects.store_nodes.empty() || !effects.forget_jobs.empty()) {
    if (sqlite3_get_autocommit(database_.get()) == 0) execute("ROLLBACK");  // of a save that failed
    execute("BEGIN");
    for (const std::string& id : effects.store_jobs) {
      write(cluster.job(id).record());
      has_stale_pages_ |= cluster.job(id).is_over();
    }
    for (const int64_t sequence : effects.forget_jobs)
      Statement(*this, "DELETE FROM jobs WHERE sequence = ?").bind(sequence).step();
    for (const std::string& name : effects.store_nodes)
      Statement(*this, "REPLACE INTO nodes VALUES (?, ?)").bind(name).bind(cluster.node(name)).step();
    execute("COMMIT");
  }
  if (has_stale_pages_) empty_write_ahead_log();
}

// While a backup is being taken it cannot, and the next save tries again.
void StateStore::empty_write_ahead_log() {
  sqlite3_busy_timeout(database_.get(), 0);
  has_stale_pages_ = sqlite3_wal_checkpoint_v2(database_.get(), nullptr, SQLITE_CHECKPOINT_TRUNCATE, nullptr,
                                               nullptr) != SQLITE_OK;
  sqlite3_busy_timeout(database_.get(), kBusyTimeoutMs);
}

void StateStore::back_up(const fs::path& copy) {
  if (path_exists(copy) && !is_backup(copy))
    throw InputError("{} exists, and is not an earlier backup; choose another name", copy.string());
  replace_file(
      copy,
      [&](File& draft) {
        Statement(*this, "VACUUM INTO ?").bind(draft.path().string()).step();
        StateStore(draft.path()).execute(kMarkAsBackup);
      },
      0600);
}

int64_t StateStore::integer(const char* sql) {
  Statement query(*this, sql);
  return query.step() ? query.integer(0) : 0;
}

void StateStore::execute(const char* sql) {
  if (sqlite3_exec(database_.get(), sql, nullptr, nullptr, nullptr) != SQLITE_OK) fail();
}

void StateStore::fail() const { throw Error("{}: {}", path_.string(), sqlite3_errmsg(database_.get())); }

}  // namespace tlcoord
