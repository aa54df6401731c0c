// How the coordinator's core shares a cluster: order, quotas, preemption and ownership.

#include "tests/support/catch.h"
#include "tests/unit/transcript.h"

namespace tlcoord::test {
namespace {

const std::string kRestartable = "fault_tolerance.max_restarts=1";

class Shared : public Transcript {
 public:
  bool runs(const std::string& job) const { return cluster.job(job).holds_slots() && !is_stopping(job); }
  bool is_stopping(const std::string& job) const { return cluster.job(job).is_stopping(); }
  void set_quota(const std::string& owner, int gpus) { cluster.set_quotas({{owner, gpus}}, now, effects); }

  // Without a heartbeat in between, which a cluster with this timeout forgives.
  void skip(Milliseconds time) {
    now += time;
    cluster.tick(now, effects);
  }
};

}  // namespace

TEST_CASE_METHOD(Shared, "the owner with the least recent use goes first, and that use fades") {
  join_with_gpus("a", 1);
  const std::string first = submit_as("heavy", 1);
  const std::string second = submit_as("heavy", 1);
  skip(1h);
  const std::string other = submit_as("light", 1);
  CHECK(status(other).queue_position() == 1);
  CHECK(status(second).queue_position() == 2);
  REQUIRE(status(second).holders_size() == 1);
  CHECK((status(second).holders(0).owner() == "heavy" && status(second).holders(0).jobs(0) == first));
  finish(first);
  CHECK(runs(other));

  const v1::Use use = cluster.use_by_owner(now).at("heavy");
  CHECK(use.gpu_seconds() == Approx(3600));
  CHECK(recent_use(use, unix_ms(now + 24h)) == Approx(recent_use(use, unix_ms(now)) / 2));
  cluster = Cluster({"cluster", 2, {cluster.job(first).record()}}, {}, now);
  CHECK(cluster.use_by_owner(now).at("heavy").recent() == Approx(use.recent()));
}

TEST_CASE_METHOD(Shared, "owners take turns when much becomes free at once") {
  join_with_gpus("a", 4);
  const std::string blocker = submit_as("other", 4);
  for (const char* owner : {"x", "x", "x", "x", "y", "y", "y", "y"}) submit_as(owner, 1);
  finish(blocker);
  for (const char* job : {"job-2", "job-3", "job-6", "job-7"}) CHECK(runs(job));
}

TEST_CASE_METHOD(Shared, "a job that fails keeps its devices, whoever else waits") {
  join_with_gpus("a", 1);
  const std::string job = submit_as("heavy", 1, {kRestartable});
  skip(1h);
  submit_as("light", 1);
  exit(job, 0, killed());
  CHECK((runs(job) && status(job).attempt() == 1));
}

TEST_CASE_METHOD(Shared, "an urgent job stops the fewest jobs, and they lose no restart") {
  for (const char* name : {"a", "b"}) join_with_gpus(name, 4);
  const std::string large = submit_as("x", 3, {kRestartable});
  const std::string once = submit_as("x", 1);
  std::vector<std::string> small;
  for (int count = 0; count < 4; ++count) small.push_back(submit_as("x", 1, {kRestartable}));

  SECTION("one large job rather than three small ones") {
    const std::string urgent = submit_as("y", 3, {"priority=1"});
    CHECK((is_stopping(large) &&
           std::ranges::none_of(small, [&](const auto& job) { return is_stopping(job); })));
    finish(large);
    CHECK(runs(urgent));
    finish(urgent);
    CHECK((runs(large) && status(large).restarts() == 0 && status(large).preemptions() == 1 &&
           status(large).failures().empty()));
  }
  SECTION("the youngest small job where that is enough") {
    submit_as("y", 1, {"priority=1"});
    CHECK((is_stopping(small[3]) && runs(small[2]) && runs(large)));
  }
  SECTION("the first victim to stop does not come back while the others save") {
    const std::string urgent = submit_as("y", 4, {"priority=1", "resources.ranks_per_node=4"});
    CHECK(runs(large));
    finish(small[0]);
    CHECK(!runs(small[0]));
    for (int index = 1; index < 4; ++index) finish(small[index]);
    CHECK(runs(urgent));
  }
  SECTION("two urgent jobs share what one victim frees") {
    submit_as("y", 2, {"priority=1"});
    submit_as("y", 1, {"priority=1"});
    CHECK((is_stopping(large) && std::ranges::all_of(small, [&](const auto& job) { return runs(job); })));
  }
  SECTION("nothing is stopped in vain") {
    submit_as("y", 8, {"priority=1"});
    CHECK((runs(large) && runs(small[0])));
  }
  SECTION("nor for an equal") {
    submit_as("y", 1);
    CHECK((runs(large) && runs(small[3])));
  }
  CHECK(runs(once));
}

TEST_CASE_METHOD(Shared,
                 "an elastic job is shrunk before any job is preempted, and grows back after a rest") {
  join_with_gpus("a", 6);
  const std::string fixed = submit_as("x", 2, {kRestartable});
  const std::string elastic = submit_as("x", 1, {"resources.world_size={min: 1, max: 4}"});
  const std::string urgent = submit_as("y", 2, {"priority=1"});
  REQUIRE((is_stopping(elastic) && runs(fixed)));
  finish(elastic);
  CHECK((runs(urgent) && status(elastic).world_size() == 2));
  finish(urgent);
  CHECK(runs(elastic));
  pass(21s);
  CHECK_THAT(status(elastic).reason(), has("grow to 4"));
}

TEST_CASE_METHOD(Shared, "only restartable jobs exceed a quota, and only while others are idle") {
  join_with_gpus("a", 4);
  set_quota("x", 2);
  const std::string within = submit_as("x", 2);
  const std::string beyond = submit_as("x", 1);
  CHECK_THAT(status(beyond).reason(), has("quota"));
  const std::string borrower = submit_as("x", 2, {kRestartable, "priority=0"});
  CHECK(runs(borrower));
  const std::string other = submit_as("y", 1, {"priority=-5"});
  REQUIRE(is_stopping(borrower));
  finish(borrower);
  CHECK(runs(other));
  finish(within);
  CHECK(runs(beyond));
}

TEST_CASE_METHOD(Shared, "an elastic job gives back what it holds beyond its quota, whatever its priority") {
  join_with_gpus("a", 4);
  set_quota("x", 2);
  const std::string elastic = submit_as("x", 1, {"resources.world_size={min: 1, max: 4}", "priority=9"});
  REQUIRE(status(elastic).world_size() == 4);
  const std::string other = submit_as("y", 2);
  finish(elastic);
  CHECK((runs(other) && runs(elastic) && status(elastic).world_size() == 2));
}

TEST_CASE_METHOD(Shared, "a token's limits refuse a job, and leave no trace") {
  join_with_gpus("a", 4);
  user = {.name = "x", .max_gpus = 2, .max_priority = 1};
  v1::SubmitRequest request;
  *request.mutable_job() = command_job({"priority=2"});
  CHECK_THROWS_WITH(send(request), has("at most 1"));
  *request.mutable_job() = command_job({"resources.world_size=3"});
  CHECK_THROWS_WITH(send(request), has("quota of 2"));
  CHECK((cluster.jobs().empty() && effects.store_jobs.empty()));
}

TEST_CASE_METHOD(Shared, "a job's Unix user comes from its token alone, and needs a worker that is root") {
  join("plain", 1);
  v1::SubmitRequest request;
  *request.mutable_job() = command_job();
  request.mutable_job()->set_unix_user("victim");
  CHECK(status(send(request)).unix_user().empty());
  user.unix_user = "own";
  CHECK_THROWS_WITH(send(request), has("workers that are root"));
  nodes["root"].set_can_switch_user(true);
  join("root", 1);
  CHECK(status(send(request)).unix_user() == "own");
}

TEST_CASE_METHOD(Shared, "resources.memory counts in placement") {
  join("a", 4, int64_t{3} << 30);
  submit({"resources.memory=2GiB"});
  CHECK_THAT(status(submit({"resources.memory=2GiB", "output=/other"})).reason(), has("2.0 GiB"));
  CHECK_THROWS_WITH(submit({"resources.memory=4GiB", "output=/third"}), has("largest node has 3.0 GiB"));
  CHECK_THROWS_WITH(submit({"resources.memory=16MiB", "output=/third"}), has("resources.memory is 16.0 MiB"));
}

TEST_CASE_METHOD(Shared, "a job runs after others have succeeded, or not at all") {
  join("a", 4);
  const std::string first = submit({"name=first"});
  const std::string second = submit({"after=first"});  // they may share an output
  const std::string third = submit({"after=" + second});
  CHECK((status(second).after(0) == first && !cluster.job(second).record().has_errand()));
  SECTION("success") {
    finish(first);
    CHECK((runs(second) && state(third) == "queued"));
  }
  SECTION("failure") {
    exit(first, 0, exit_reason(v1::ExitReason::BAD_INPUT));
    CHECK((state(second) == "cancelled" && state(third) == "cancelled"));
    CHECK_THROWS_WITH(submit({"after=first"}), has("ended as failed"));
  }
  CHECK_THROWS_WITH(submit({"after=nothing"}), has("no job 'nothing'"));
}

TEST_CASE_METHOD(Shared, "a name stands for a client's own job") {
  join_with_gpus("a", 2);
  const std::string own = submit_as("x", 1, {"name=train"});
  submit_as("y", 1, {"name=train"});
  CHECK(cluster.job_for({"x"}, Right::kControl, "train").id() == own);
  CHECK_THROWS_AS(cluster.job_for({"z"}, Right::kControl, "train"), DeniedError);
}

}  // namespace tlcoord::test
