#include "coordinator/server/state_store.h"

#include <SQLiteCpp/SQLiteCpp.h>
#include <sqlite3.h>

#include "common/base/hash.h"
#include "coordinator/server/state_migration.h"

namespace tlcoord {
namespace {

constexpr int kVersion = 3;
constexpr int kBusyTimeoutMs = 5000;
constexpr std::string_view kBackupMark = "TLBK";
constexpr const char* kMarkAsBackup = "PRAGMA application_id = 0x544C424B";
constexpr int kMarkOffset = 68;  // of application_id in the file's header

constexpr const char* kSchema = R"(
  CREATE TABLE cluster (id TEXT NOT NULL, term INTEGER NOT NULL);
  CREATE TABLE jobs (sequence INTEGER PRIMARY KEY, record BLOB NOT NULL);  -- JobRecord
  CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);        -- NodeRecord
)";

bool is_backup(const fs::path& path) {
  return File::open_to_read(path).read_at(kMarkOffset, kBackupMark.size()) == kBackupMark;
}

// Runs `action`, and turns an error of SQLite's into an Error that names the file.
template <typename Action>
auto naming_file(const fs::path& path, Action action) {
  try {
    return action();
  } catch (const SQLite::Exception& error) {
    throw Error("{}: {}", path.string(), error.what());
  }
}

int version_of(SQLite::Database& database) { return database.execAndGet("PRAGMA user_version").getInt(); }

void set_current_version(SQLite::Database& database) {
  database.exec(fmt::format("PRAGMA user_version = {}", kVersion));
}

template <typename Record>
std::vector<Record> read_records(SQLite::Database& database, const char* sql) {
  std::vector<Record> records;
  for (SQLite::Statement query(database, sql); query.executeStep();) {
    if (!records.emplace_back().ParseFromString(query.getColumn(0).getString()))
      throw InputError("{}: a record is damaged; restore the file from a backup", database.getFilename());
  }
  return records;
}

std::vector<v1::JobRecord> read_jobs(SQLite::Database& database) {
  return read_records<v1::JobRecord>(database, "SELECT record FROM jobs ORDER BY sequence");
}

template <typename Key>
void write_record(SQLite::Database& database, const char* sql, const Key& key,
                  const google::protobuf::Message& record) {
  const std::string bytes = record.SerializeAsString();
  SQLite::Statement statement(database, sql);
  statement.bind(1, key);
  statement.bind(2, bytes.data(), static_cast<int>(bytes.size()));
  statement.exec();
}

void write_job(SQLite::Database& database, const v1::JobRecord& record) {
  write_record(database, "REPLACE INTO jobs VALUES (?, ?)", record.sequence(), record);
}

template <typename Value>
void execute_with(SQLite::Database& database, const char* sql, const Value& value) {
  SQLite::Statement statement(database, sql);
  statement.bind(1, value);
  statement.exec();
}

}  // namespace

StateStore::StateStore(fs::path path) : path_(std::move(path)) {
  File(path_, O_RDWR | O_CREAT, 0600).sync();  // jobs' environments may hold secrets
  // A restored backup would be corrupted by the write-ahead log of the database that it replaced.
  if (is_backup(path_)) fs::remove(path_.string() + "-wal");
  naming_file(path_, [&] {
    database_ = std::make_unique<SQLite::Database>(path_.string(), SQLite::OPEN_READWRITE, kBusyTimeoutMs);
    const int version = version_of(*database_);
    if (version > kVersion) {
      throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord",
                       path_.string(), version, kVersion);
    }
    database_->exec("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON");
    if (version != 0) return;
    SQLite::Transaction transaction(*database_);
    database_->exec(kSchema);
    execute_with(*database_, "INSERT INTO cluster VALUES (?, 0)", random_hex(1));
    set_current_version(*database_);
    transaction.commit();
  });
}

StateStore::~StateStore() = default;

StoredCluster StateStore::load(Time now) {
  return naming_file(path_, [&] {
    if (version_of(*database_) < kVersion) migrate(now);
    SQLite::Statement cluster(*database_, "SELECT id FROM cluster");
    if (!cluster.executeStep())
      throw InputError("{}: the cluster's id is missing; restore the file from a backup", path_.string());
    return StoredCluster{.id = cluster.getColumn(0).getString(),
                         .jobs = read_jobs(*database_),
                         .nodes = read_records<v1::NodeRecord>(*database_, "SELECT record FROM nodes"),
                         .is_restored = database_->execAndGet("PRAGMA application_id").getInt() != 0};
  });
}

void StateStore::migrate(Time now) {
  const int version = version_of(*database_);
  SQLite::Transaction transaction(*database_);
  for (v1::JobRecord& record : read_jobs(*database_)) {
    if (version == 1) migrate_job_from_version_1(record, now);
    migrate_job_from_version_2(record);
    write_job(*database_, record);
  }
  for (v1::NodeRecord& record : read_records<v1::NodeRecord>(*database_, "SELECT record FROM nodes")) {
    migrate_node_from_version_2(record);
    write_record(*database_, "REPLACE INTO nodes VALUES (?, ?)", record.info().name(), record);
  }
  set_current_version(*database_);
  transaction.commit();
  database_->exec("VACUUM");  // early releases left ended jobs' environments in free pages
}

int64_t StateStore::begin_term() {
  return naming_file(path_, [&] {
    database_->exec(
        "UPDATE cluster SET term = term + 1; PRAGMA application_id = 0; PRAGMA journal_mode = WAL");
    empty_write_ahead_log();
    return database_->execAndGet("SELECT term FROM cluster").getInt64();
  });
}

void StateStore::save(const Cluster& cluster, const Effects& effects) {
  naming_file(path_, [&] {
    if (!effects.store_jobs.empty() || !effects.store_nodes.empty() || !effects.forget_jobs.empty() ||
        !effects.forget_nodes.empty()) {
      SQLite::Transaction transaction(*database_);
      for (const std::string& id : effects.store_jobs) {
        write_job(*database_, cluster.job(id).record());
        has_stale_pages_ |= cluster.job(id).is_over();
      }
      for (const int64_t sequence : effects.forget_jobs)
        execute_with(*database_, "DELETE FROM jobs WHERE sequence = ?", sequence);
      for (const std::string& name : effects.store_nodes)
        write_record(*database_, "REPLACE INTO nodes VALUES (?, ?)", name, cluster.node(name));
      for (const std::string& name : effects.forget_nodes)
        execute_with(*database_, "DELETE FROM nodes WHERE name = ?", name);
      transaction.commit();
    }
    if (has_stale_pages_) empty_write_ahead_log();
  });
}

// This fails, without waiting, while a backup is reading the database. The next save then tries again.
void StateStore::empty_write_ahead_log() {
  database_->setBusyTimeout(0);
  has_stale_pages_ = sqlite3_wal_checkpoint_v2(database_->getHandle(), nullptr, SQLITE_CHECKPOINT_TRUNCATE,
                                               nullptr, nullptr) != SQLITE_OK;
  database_->setBusyTimeout(kBusyTimeoutMs);
}

void StateStore::back_up(const fs::path& copy) {
  if (path_exists(copy) && !is_backup(copy))
    throw InputError("{} exists, and is not an earlier backup; choose another name", copy.string());
  const auto write_copy = [&](File& draft) {
    naming_file(path_, [&] { execute_with(*database_, "VACUUM INTO ?", draft.path().string()); });
    naming_file(copy, [&] { StateStore(draft.path()).database_->exec(kMarkAsBackup); });
  };
  replace_file(copy, write_copy, 0600);
}

}  // namespace tlcoord
