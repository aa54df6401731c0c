// Shared storage as people have it, on a stand-in.

#include "tests/support/storage.h"

#include <csignal>

#include "tests/support/scripts.h"

namespace tlcoord::test {

TEST_CASE("a job recovers on storage that caches absent names, when rank 0 moves and its old node stays") {
  if (!enter_private_mounts()) return;
  TestCluster cluster(kQuickHeartbeats);
  const JobFolder job;
  std::map<std::string, StandInStorage> machines;
  const auto start = [&](const std::string& name) {
    machines.try_emplace(name, job.path(), true).first->second.on_machine([&] {
      cluster.start_worker(name, 1);
    });
  };
  for (const char* name : {"b", "c"}) start(name);
  const Words settings =
      layout(1, 1, 2, {kEndless, "fault_tolerance={checkpoint_every: 20, warm_restart: false}"});
  const std::string id = cluster.submit(job, settings);
  eventually("a checkpoint", [&] { return job.last_step() > 45; });
  start("a");
  cluster.worker("c").signal(SIGKILL);
  const Json ranks = cluster.running(id, 1)["ranks"];
  CHECK(ranks[0]["node"] == "a");
  CHECK(ranks[1]["node"] == "b");
  require_more_steps(job);
  cluster.call({"cancel", id});
  CHECK(cluster.finish(id)["failures"].size() == 1);
  check_as_if_undisturbed(job, layout(1, 1, 2));
}

TEST_CASE("on storage that caches absent names, a stale attempt sees the new claim") {
  if (!enter_private_mounts()) return;
  TestCluster cluster(kQuickHeartbeats);
  const JobFolder job;
  const StandInStorage cached(job.path(), true);
  cached.on_machine([&] { cluster.start_worker("a", 1); });
  const std::string id =
      cluster.submit(job, {kEndless, "fault_tolerance={checkpoint_every: 20, snapshot_every: never}"});
  const pid_t stale = cluster.running(id)["ranks"][0]["pid"];
  eventually("a checkpoint", [&] { return job.last_step() > 45; });
  cluster.start_worker("b", 1);
  suspend(cluster.worker("a").pid());
  suspend(stale);
  cluster.running(id, 1);
  cluster.call({"cancel", id});
  cluster.finish(id);
  const Words checkpoints = job.checkpoints();
  kill(stale, SIGCONT);
  eventually("the stale rank's end", [&] { return !is_alive(stale); });
  CHECK(job.checkpoints() == checkpoints);
}

TEST_CASE("an I/O error from a look-up is not taken for an absent checkpoint") {
  if (!enter_private_mounts()) return;
  const std::string name = GENERATE("checkpoints", "manifest.json");
  const JobFolder job;
  job.run({"train.steps=3"});
  const Words checkpoints = job.checkpoints();
  const StandInStorage storage(job.output());
  storage.add("io-errors", name);
  storage.on_machine([&] { CHECK_THAT(job.try_run().err, has("Input/output error")); });
  CHECK(job.checkpoints() == checkpoints);
  CHECK(job.lines().size() == 3);
  storage.remove("io-errors");
  storage.on_machine([&] { job.run(); });
  CHECK(job.lines().size() == job.metrics().size());
}

TEST_CASE("a job trains, resumes and starts over on storage that renames no folder") {
  if (!enter_private_mounts()) return;
  const JobFolder job;
  const StandInStorage storage(job.path());
  storage.add("gcsfuse");
  storage.on_machine([&] {
    job.run(layout(1, 2, 1, {"train.steps=4", "fault_tolerance={checkpoint_every: 1, keep_checkpoints: 2}"}));
    CHECK(job.checkpoints().size() == 2);
    job.run(layout(1, 2, 1));
  });
  check_as_if_undisturbed(job, layout(1, 2, 1));
  const std::string weights = job.weights();
  storage.on_machine([&] { job.run({"train.steps=1"}, {"--fresh"}); });
  CHECK((contents(job.output() / "earlier-runs/1/model/model.safetensors") == weights));
}

TEST_CASE("storage that renames nothing is refused before step 1, by what it lacks") {
  if (!enter_private_mounts()) return;
  const JobFolder job;
  const StandInStorage storage(job.path());
  storage.add("mountpoint");
  storage.on_machine([&] { CHECK_THAT(job.try_run().err, has("cannot rename") || has("cannot append")); });
  CHECK(job.lines().empty());
}

}  // namespace tlcoord::test
