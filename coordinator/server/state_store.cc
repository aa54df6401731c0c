#include "coordinator/server/state_store.h"

#include <sqlite3.h>

#include "common/base/hash.h"

namespace tlcoord {
namespace {

constexpr int kVersion = 1;

constexpr const char* kSchema = R"(
  CREATE TABLE cluster (id TEXT NOT NULL, term INTEGER NOT NULL);
  CREATE TABLE jobs (sequence INTEGER PRIMARY KEY, record BLOB NOT NULL);  -- JobRecord
  CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);        -- NodeRecord
  PRAGMA user_version = 1;
)";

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
  sqlite3* opened = nullptr;
  const int status = sqlite3_open(path_.c_str(), &opened);
  database_.reset(opened);
  if (status != SQLITE_OK) fail();
  sqlite3_busy_timeout(opened, 5000);  // someone may be taking a backup

  int64_t version = 0;
  if (Statement query(*this, "PRAGMA user_version"); query.step()) version = query.integer(0);
  if (version > kVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord",
                     path_.string(), version, kVersion);
  }
  execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL");
  if (version == 0) {
    execute("BEGIN");
    execute(kSchema);
    Statement(*this, "INSERT INTO cluster VALUES (?, 0)").bind(random_hex(1)).step();
    execute("COMMIT");
  }
}

StoredCluster StateStore::begin_term() {
  execute("UPDATE cluster SET term = term + 1");
  Statement cluster(*this, "SELECT id, term FROM cluster");
  if (!cluster.step())
    throw InputError("{}: the cluster's id is missing; restore the file from a backup", path_.string());
  return {cluster.bytes(0), cluster.integer(1),
          Statement(*this, "SELECT record FROM jobs ORDER BY sequence").records<v1::JobRecord>(),
          Statement(*this, "SELECT record FROM nodes").records<v1::NodeRecord>()};
}

void StateStore::save(const Cluster& cluster, const Effects& effects) {
  if (effects.store_jobs.empty() && effects.store_nodes.empty() && effects.forget_jobs.empty()) return;
  execute("BEGIN");
  for (const std::string& id : effects.store_jobs) {
    const v1::JobRecord& record = cluster.job(id).record();
    Statement(*this, "REPLACE INTO jobs VALUES (?, ?)").bind(record.sequence()).bind(record).step();
  }
  for (const int64_t sequence : effects.forget_jobs)
    Statement(*this, "DELETE FROM jobs WHERE sequence = ?").bind(sequence).step();
  for (const std::string& name : effects.store_nodes)
    Statement(*this, "REPLACE INTO nodes VALUES (?, ?)").bind(name).bind(cluster.node(name)).step();
  execute("COMMIT");
}

void StateStore::execute(const char* sql) {
  if (sqlite3_exec(database_.get(), sql, nullptr, nullptr, nullptr) != SQLITE_OK) fail();
}

void StateStore::fail() const { throw Error("{}: {}", path_.string(), sqlite3_errmsg(database_.get())); }

}  // namespace tlcoord
