// However a job ends, a step that a snapshot has becomes a checkpoint, and the ending says where a resume
// starts.

#include <csignal>
#include <regex>
#include <set>

#include "tests/support/scripts.h"
#include "tests/support/storage.h"

namespace tlcoord::test {
namespace {

const std::string kEveryStep = "fault_tolerance.snapshot_every=1";

// Returns the step that the ending names, which must be that of the newest checkpoint.
int64_t require_saved(const JobFolder& job, const std::string& ending, int64_t least_step) {
  INFO(ending);
  std::smatch named;
  REQUIRE(std::regex_search(ending, named, std::regex("(saved at|resume starts from) step ([0-9]+)")));
  const int64_t step = std::stoll(named[2]);
  CHECK(step >= least_step);
  CHECK(json_in(job.checkpoint(job.checkpoints().back()) / "manifest.json")["step"] == step);
  return step;
}

// A step that a snapshot has.
int64_t await_snapshot(const TestCluster& cluster, const std::string& id) {
  Json step;
  eventually("a snapshot", [&] { return (step = cluster.status(id)["snapshot_step"]) > 3; });
  return step;
}

void await_reason(const TestCluster& cluster, const std::string& id, const std::string& words) {
  eventually(words, [&] { return cluster.status(id)["reason"].dump().find(words) != std::string::npos; });
}

}  // namespace

TEST_CASE("a job that has used up its restarts saves its snapshot, and a rerun goes on from it") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const std::string id =
      cluster.submit(job, layout(1, 2, 1, {kEndless, kEveryStep, "fault_tolerance.max_restarts=0"}));
  const int64_t held = await_snapshot(cluster, id);
  kill(cluster.status(id)["ranks"][1]["pid"], SIGKILL);
  const Json last = cluster.finish(id);
  CHECK(last["state"] == "failed");
  const int64_t saved = require_saved(job, last["reason"], held);
  CHECK_THAT(contents(job.output() / "run.log"), has("attempt 0 failed") && has("SIGKILL"));

  const int64_t steps = job.last_step() + 3;
  CHECK_THAT(job.run(layout(1, 2, 1, {fmt::format("train.steps={}", steps)})).err,
             has(fmt::format("step {}", saved)));
  check_as_if_undisturbed(job, layout(1, 2, 1));
}

TEST_CASE("a job that waits for a lost node saves its snapshot with no rank, and a cancel names it") {
  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b"}) cluster.start_worker(name, 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(1, 1, 2, {kEndless, kEveryStep}));
  const int64_t held = await_snapshot(cluster, id);
  cluster.worker("b").signal(SIGKILL);
  await_reason(cluster, id, "waiting for workers");
  CHECK_THAT(cluster.call(job.command("submit", {})).err, has("is in use by " + id));
  cluster.call({"cancel", id});
  require_saved(job, cluster.finish(id)["reason"], held - 1);
}

TEST_CASE("a cancel just after a rank's death loses nothing") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(2, 1, 1, {kEndless, kEveryStep}));
  const int64_t held = await_snapshot(cluster, id);
  const pid_t rank = cluster.status(id)["ranks"][1]["pid"];
  suspend(rank);
  cluster.call({"cancel", id});
  kill(rank, SIGKILL);
  require_saved(job, cluster.finish(id)["reason"], held);
}

TEST_CASE("a paused job, and one whose worker loses its terminal, save when they are stopped") {
  const std::string how = GENERATE("cancel", "TERM", "HUP");
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const std::string id =
      cluster.submit(job, layout(2, 1, 1, {kEndless, "fault_tolerance.snapshot_every=never"}));
  const Json ranks = cluster.running(id)["ranks"];
  require_more_steps(job);
  cluster.call({"signal", id, "STOP"});
  for (const Json& rank : ranks) eventually("a pause", [&] { return process_state(rank["pid"]) == 'T'; });
  if (how != "cancel") {
    cluster.worker("a").signal(how == "HUP" ? SIGHUP : SIGTERM);
    CHECK(cluster.worker("a").wait().code == 0);
  }
  cluster.call({"cancel", id});
  const Json last = cluster.finish(id);
  require_saved(job, last["reason"], job.last_step());
  CHECK(last["failures"].empty());
}

TEST_CASE("a restart needs neither the base weights nor an unchanged glob") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const JobFolder job;
  make_folders(job / "corpus");
  job.copy(golden("train.uint16"), "corpus/b.uint16");
  const Words settings = {kEndless, kEveryStep, "model.path=" + job.copy(golden("tied"), "base").string(),
                          "data.train=" + (job / "corpus/*.uint16").string()};
  const std::string id = cluster.submit(job, settings);
  await_snapshot(cluster, id);
  job.copy(golden("validation.uint16"), "corpus/a.uint16");
  fs::remove_all(job / "base");
  kill(cluster.status(id)["ranks"][0]["pid"], SIGKILL);
  cluster.running(id, 1);
  require_more_steps(job);
  cluster.call({"cancel", id});
  cluster.finish(id);

  fs::remove(job / "corpus/a.uint16");
  job.run({settings[2], settings[3], fmt::format("train.steps={}", job.last_step() + 2)});
  check_as_if_undisturbed(job, {});
}

TEST_CASE("a job whose storage refuses frees its devices and waits, and loses no step") {
  if (!enter_private_mounts()) return;
  const std::string trait = GENERATE("full", "read-only");
  TestCluster cluster;
  const JobFolder job;
  make_folders(job.output());
  const StandInStorage storage(job.output());
  storage.on_machine([&] { cluster.start_worker("a", 1); });
  const std::string id = cluster.submit(job, {kEndless, kEveryStep, "fault_tolerance.max_restarts=0"});
  const int64_t held = await_snapshot(cluster, id);
  storage.add(trait);
  cluster.call({"drain", "a"});
  await_reason(cluster, id, "waiting for storage");
  CHECK_THAT(text_of(cluster.status(id)["reason"]), has(trait == "full" ? "No space left" : "Read-only"));
  cluster.call({"undrain", "a"});
  CHECK(cluster.finish(cluster.submit(ScriptJob("true"), {"workdir=/"}))["state"] == "succeeded");

  if (trait == "full") {
    storage.remove(trait);
    cluster.running(id, 1);
    require_more_steps(job);
  }
  cluster.call({"cancel", id});
  const Json last = cluster.finish(id);
  if (trait == "full") {
    require_saved(job, last["reason"], held);
    check_as_if_undisturbed(job, {});
  } else {
    CHECK_THAT(text_of(last["reason"]), has("without saving steps 1 to ") && has("Read-only"));
  }
}

TEST_CASE("a job whose last save is refused finishes once there is room") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const JobFolder job;
  const ScriptJob blocker("until test -e go; do sleep 0.02; done");
  cluster.submit(blocker, {});
  const std::string id = cluster.submit(job, {});
  await_reason(cluster, id, "waiting for slots");
  fs::remove(job.output() / "checkpoints");
  job.write("out/checkpoints", "in the way");
  blocker.write("go", "");
  await_reason(cluster, id, "waiting for storage");
  fs::remove(job.output() / "checkpoints");
  CHECK(cluster.finish(id)["state"] == "succeeded");
  CHECK(job.lines().size() == 10);
  check_as_if_undisturbed(job, {});
}

TEST_CASE("an output that cannot take a checkpoint is refused before step 1") {
  const JobFolder job;
  job.write("out/checkpoints", "mine");
  CHECK_THAT(job.try_run().err, has("checkpoints"));
  CHECK(contents(job.output() / "checkpoints") == "mine");
  CHECK(job.lines().empty());
  fs::remove(job.output() / "checkpoints");

  if (!enter_private_mounts()) return;
  const StandInStorage storage(job.output());
  storage.add("small");
  storage.on_machine([&] { CHECK_THAT(job.try_run().err, has("free") && has("one checkpoint")); });
  CHECK(job.lines().empty());
}

TEST_CASE("after a restore, jobs that the coordinator does not know save and stop, and no id is used again") {
  const bool is_backup = GENERATE(true, false);
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const std::string first = cluster.submit(ScriptJob("echo first"), {"workdir=/"});
  cluster.finish(first);
  if (is_backup) REQUIRE(tlcoord({"backup", "--state-dir", cluster / "state", cluster / "copy"}).code == 0);
  if (!is_backup) cluster.copy(cluster / "state/state.db", "copy");
  const JobFolder job;
  const std::string unknown = cluster.submit(job, {kEndless});
  require_more_steps(job);

  cluster.coordinator().signal(is_backup ? SIGKILL : SIGTERM);  // the first leaves a write-ahead log
  cluster.coordinator().wait();
  fs::copy(cluster / "copy", cluster / "state/state.db", fs::copy_options::overwrite_existing);
  cluster.start_coordinator();
  const std::string next = cluster.submit(ScriptJob("echo next"), {"workdir=/"}, {"--wait-for-workers"});
  CHECK(cluster.finish(next)["state"] == "succeeded");
  CHECK(std::set{first, unknown, next}.size() == 3);
  CHECK(cluster.call({"logs", next}).out == "[rank 0] next\n");
  CHECK(cluster.status(first)["state"] == "succeeded");
  CHECK_THAT(cluster.worker("a").err(), has("no record of attempt 0 of " + unknown));
  CHECK(json_in(job.checkpoint(job.checkpoints().at(0)) / "manifest.json")["step"] == job.last_step());
}

}  // namespace tlcoord::test
