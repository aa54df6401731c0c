#include "tests/support/scripts.h"

namespace tlcoord::test {

TEST_CASE("an urgent job starts on a full cluster, and the engine's jobs that made room lose no step") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder first;
  const JobFolder second;
  const Words settings = {kEndless, "fault_tolerance={max_restarts: 0, snapshot_every: never}"};
  const Words ids = {cluster.submit(first, settings), cluster.submit(second, settings)};
  for (const JobFolder* job : {&first, &second}) require_more_steps(*job);

  const ScriptJob urgent("true", 2);
  REQUIRE(cluster.finish(cluster.submit(urgent, {"priority=1"}))["state"] == "succeeded");
  for (const std::string& id : ids) {
    const Json status = cluster.running(id, 1);
    CHECK((status["preemptions"] == 1 && status["restarts"] == 0 && status["failures"].empty()));
  }
  for (const JobFolder* job : {&first, &second}) require_more_steps(*job);
  cluster.call(Words{"cancel"} + ids);
  CHECK(cluster.call(Words{"wait"} + ids).code == 1);
  for (const JobFolder* job : {&first, &second}) {
    CHECK(std::ssize(job->lines()) == job->last_step());
    check_as_if_undisturbed(*job, {});
  }
}

TEST_CASE(
    "a preempted program gets its signal and its grace period, and one that cannot restart is left alone") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const ScriptJob once(kIdle);
  const ScriptJob victim(
      "trap 'echo > signalled; until test -e saved; do sleep 0.02; done; exit 1' TERM; echo > up; " + kIdle);
  const std::string kept = cluster.submit(once, {});
  const std::string id = cluster.submit(victim, {"fault_tolerance.max_restarts=1"});
  victim.line_in("up");
  const ScriptJob urgent("true");
  const std::string waiting = cluster.submit(urgent, {"priority=1"});
  victim.line_in("signalled");
  const Json status = cluster.status(waiting);
  CHECK((status["queue_position"] == 1 && status["held_by"][0]["devices"] == 2));
  victim.write("saved", "");
  CHECK(cluster.running(id, 1)["restarts"] == 0);
  CHECK((cluster.status(waiting)["state"] == "succeeded" && cluster.status(kept)["attempt"] == 0));
}

}  // namespace tlcoord::test
