#include "tests/support/scripts.h"

namespace tlcoord::test {

TEST_CASE("tokens have names and roles, and change beside a running coordinator") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const auto token = [&](Words words) {
    words.insert(words.begin(), {"token", "--state-dir", cluster / "state"});
    return tlcoord(words);
  };
  const fs::path research = cluster.write("research.yaml", token({"create", "research"}).out);
  const fs::path viewer =
      cluster.write("viewer.yaml", token({"create", "viewer", "--role", "read-only"}).out);
  CHECK_THAT(token({"list"}).out, has("viewer    read-only") && !has("tlr_"));
  CHECK_THAT(token({"create", "viewer"}).err, has("already"));

  const ScriptJob job("sleep 1000");
  CHECK(tlcoord(job.command("submit", {}, {"--config", research})).code == 0);
  const pid_t rank = cluster.running("job-1")["ranks"][0]["pid"];
  CHECK_THAT(tlcoord({"jobs", "--config", viewer}).out, has("research"));
  for (Words change : {job.command("submit", {}), Words{"cancel", "job-1"}, Words{"signal", "job-1", "TERM"},
                       Words{"drain", "a"}}) {
    change.insert(change.end(), {"--config", viewer});
    CHECK(tlcoord(change).code == 3);
  }
  CHECK(Process("tlworker", {"--config", viewer, "--state-dir", cluster / "b", "--name", "b"}).wait().code ==
        3);

  Process watcher("tlcoord", {"wait", "job-1", "--config", viewer});
  eventually("the watcher", [&] { return !watcher.out().empty(); });
  token({"revoke", "viewer"});
  CHECK(watcher.wait().code == 3);
  const fs::path rotated = cluster.write("rotated.yaml", token({"rotate", "research"}).out);
  CHECK(tlcoord({"jobs", "--config", research}).code == 3);
  CHECK(tlcoord({"jobs", "--config", rotated}).code == 0);

  // This rewrites the worker's file, which it reads again once it is refused.
  token({"rotate", "worker"});
  eventually("the worker's return", [&] {
    const std::string log = cluster.worker("a").err();
    return log.rfind("connected to") > log.find("refused the token");
  });
  CHECK((is_alive(rank) && cluster.status("job-1")["attempt"] == 0));
}

}  // namespace tlcoord::test
