#include "coordinator/server/state_store.h"

#include <SQLiteCpp/SQLiteCpp.h>

#include "common/model/model_config.h"
#include "proto/job/communication.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/monitoring.proto.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {
namespace {

const Time kNow = Time() + std::chrono::hours(1);

// A copy of the fixture, which has a job that succeeded, one that failed and one that is queued.
class OldState {
 public:
  static int version_of(const fs::path& file) {
    return SQLite::Database(file.string()).execAndGet("PRAGMA user_version").getInt();
  }

  // Changes a record behind the store's back, so that the file stays at version 1.
  void edit_job(int sequence, const std::function<void(v1::JobRecord&)>& edit) const {
    SQLite::Database database(path.string(), SQLite::OPEN_READWRITE);
    v1::JobRecord record;
    const std::string where = fmt::format(" WHERE sequence = {}", sequence);
    REQUIRE(record.ParseFromString(database.execAndGet("SELECT record FROM jobs" + where).getString()));
    edit(record);
    const std::string bytes = record.SerializeAsString();
    SQLite::Statement update(database, "UPDATE jobs SET record = ?" + where);
    update.bind(1, bytes.data(), static_cast<int>(bytes.size()));
    update.exec();
  }

  // Takes the first job back to before its ranks had exited.
  void make_first_job_run() const {
    edit_job(1, [](v1::JobRecord& record) {
      record.set_state(v1::JOB_STATE_RUNNING);
      record.mutable_attempt()->set_over(false);
      record.mutable_attempt()->clear_exit_order();
      for (v1::RankReport& rank : *record.mutable_attempt()->mutable_ranks()) rank.clear_exit();
    });
  }

  Scratch scratch;
  fs::path path = scratch.copy(source_path("tests/fixtures/state-v1/state/state.db"), "state.db");
};

}  // namespace

TEST_CASE_METHOD(OldState, "version 1 state is migrated once") {
  REQUIRE(version_of(path) == 1);
  const StoredCluster stored = StateStore(path).load(kNow);
  CHECK(version_of(path) == 3);
  REQUIRE(stored.jobs.size() == 3);
  for (const v1::JobRecord& record : stored.jobs) {
    CHECK(record.job().monitoring().interval_ms() == 1000);
    CHECK(record.finished_ms() == (is_final(record.state()) ? unix_ms(kNow) : 0));
    CHECK_NOTHROW(check_job(record.job()));
  }
  CHECK(!stored.jobs[2].has_plan());

  const StoredCluster again = StateStore(path).load(kNow + std::chrono::hours(1));
  for (size_t index = 0; index < stored.jobs.size(); ++index)
    CHECK(again.jobs.at(index).DebugString() == stored.jobs[index].DebugString());
}

TEST_CASE_METHOD(OldState, "version 1 state gives a running job's worker a complete plan") {
  make_first_job_run();
  Cluster cluster(StateStore(path).load(kNow), {}, kNow);
  CHECK(cluster.job("job-1").record().attempt().started_ms() == unix_ms(kNow));
  const v1::Assignment assignment = cluster.assignment_for("old");
  REQUIRE(assignment.attempts_size() == 1);
  const v1::AttemptAssignment& attempt = assignment.attempts(0);
  CHECK(attempt.goal() == v1::GOAL_RUN);
  CHECK(attempt.plan().architecture().DebugString() ==
        parse_model_config(attempt.job().model()).architecture.DebugString());
  CHECK(attempt.plan().communication().bucket_bytes() == 25 << 20);
  CHECK(attempt.plan().strategy() == v1::MEMORY_STRATEGY_BASIC);
}

TEST_CASE_METHOD(OldState, "version 1 state opens even if a job's model is now refused") {
  make_first_job_run();
  for (const int sequence : {1, 2}) {
    edit_job(sequence, [](v1::JobRecord& record) {
      record.mutable_job()->mutable_model()->set_config_json(R"({"model_type": "retired"})");
    });
  }
  Cluster cluster(StateStore(path).load(kNow), {}, kNow);
  CHECK(cluster.job("job-1").record().state() == v1::JOB_STATE_FAILED);
  CHECK_THAT(cluster.job("job-1").record().reason(), has("cannot run its model") && has("retired"));
  CHECK_THAT(cluster.job("job-2").record().reason(), has("no file matches"));
  CHECK(cluster.assignment_for("old").attempts().empty());
}

TEST_CASE_METHOD(OldState, "version 1 state loses the environments of only the jobs that have ended") {
  edit_job(1, [](v1::JobRecord& record) { (*record.mutable_job()->mutable_env())["KEY"] = "spent-secret"; });
  edit_job(3, [](v1::JobRecord& record) { (*record.mutable_job()->mutable_env())["KEY"] = "live-secret"; });
  REQUIRE(contents(path).find("spent-secret") != std::string::npos);
  CHECK(StateStore(path).load(kNow).jobs.at(2).job().env().at("KEY") == "live-secret");
  CHECK(contents(path).find("spent-secret") == std::string::npos);
}

TEST_CASE_METHOD(OldState,
                 "version 1 state is not changed by a backup, which is migrated when it is restored") {
  StateStore(path).back_up(scratch / "copy");
  CHECK(version_of(path) == 1);  // an older coordinator may still be using it
  const StoredCluster restored = StateStore(scratch / "copy").load(kNow);
  CHECK(restored.is_restored);
  CHECK(restored.jobs.at(0).plan().has_communication());
  CHECK(version_of(scratch / "copy") == 3);
}

TEST_CASE_METHOD(OldState, "version 1 state stays as it was if its migration fails") {
  SQLite::Database(path.string(), SQLite::OPEN_READWRITE)
      .exec(
          "CREATE TRIGGER refuse BEFORE INSERT ON jobs WHEN NEW.sequence = 3 "
          "BEGIN SELECT RAISE(ABORT, 'no more writes'); END");
  CHECK_THROWS_WITH(StateStore(path).load(kNow), path.string() + ": no more writes");
  CHECK(version_of(path) == 1);
  edit_job(1, [](const v1::JobRecord& record) { CHECK(record.finished_ms() == 0); });
}

TEST_CASE("a state file that is no database is refused by name") {
  const Scratch scratch;
  const fs::path path = scratch.write("state.db", std::string(4096, 'x'));
  CHECK_THROWS_WITH(StateStore(path), has(path.string() + ": file is not a database"));
}

}  // namespace tlcoord::test
