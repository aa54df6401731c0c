// Warm restarts of the engine: survivors, spares, and dead nodes that are found before the heartbeat timeout.
#include <csignal>

#include "tests/support/catch.h"
#include "tests/support/programs.h"
#include "tests/support/scripts.h"
#include "tests/support/survivors.h"

namespace tlcoord::test {
namespace {

// So that only the survivors can have kept a step.
const Words kUnsaved = {kEndless, "data.validation=null", "data.shuffle=true",
                        "fault_tolerance.snapshot_every=never"};
const Words kPatientHeartbeats = {"--heartbeat-timeout", "1h"};

struct Case {
  std::string golden_case;
  Words settings;
  int victim;
};

}  // namespace

TEST_CASE("the other ranks outlive a killed one, which copies a replica's state, and no step is done twice") {
  const auto [name, more, victim] = GENERATE(values<Case>({
      {"base", {"parallel={dp: 2}", "communication.backend=gloo"}, 0},
      {"base", {"parallel={dp: 2, tp: 2, pp: 2}"}, 5},
      {"llama", {"parallel={dp: 4, zero: 3, zero_group: 2}"}, 1},
      {"llama", {"parallel={dp: 4, zero: 1, zero_group: 2}", "precision=bf16", "memory.offload=disk"}, 3},
      {"qwen3_moe", {"parallel={dp: 4, ep: 2}"}, 1},
      {"llama", {"parallel={cp: 2}", "lora=true"}, 1},
  }));
  INFO(name << " " << more[0]);
  TestCluster cluster;
  for (const char* node : {"a", "b"}) cluster.start_worker(node, 4);
  const JobFolder job(name);
  const Words settings = kUnsaved + more + Words{"resources.threads_per_rank=1"};
  const std::string id = cluster.submit(job, settings);
  check_survival(cluster, id, job, victim);
  stop_job(cluster, id, job);
  CHECK(std::ssize(job.lines()) == job.last_step());
  check_as_if_undisturbed(job, settings, name);
}

TEST_CASE("without a replica of what was lost, the survivors go back to a snapshot") {
  const Words more = GENERATE(Words{"parallel={pp: 2}"}, Words{"parallel={dp: 2, zero: 2}"},
                              Words{"parallel={dp: 2}", "communication.compression.type=top_k"});
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const Words settings = kUnsaved + more + Words{"fault_tolerance.snapshot_every=5"};
  const std::string id = cluster.submit(job, settings);
  eventually("a snapshot", [&] { return cluster.status(id)["snapshot_step"] > 5; });
  check_survival(cluster, id, job, 1, "resuming from the snapshot");
  stop_job(cluster, id, job);
  check_as_if_undisturbed(job, settings);
}

TEST_CASE("with nothing saved and no replica, the survivors start again from the initial weights") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const Words settings = layout(1, 2, 1, kUnsaved);
  const std::string id = cluster.submit(job, settings);
  check_survival(cluster, id, job, 1, "");
  stop_job(cluster, id, job);
  check_as_if_undisturbed(job, settings);
}

TEST_CASE("a rank that does not answer an abort is killed and replaced") {
  TestCluster cluster;
  for (const char* node : {"a", "b"}) cluster.start_worker(node, 1);
  cluster.start_bad_worker("c", 1);
  const JobFolder job;
  const Words settings = layout(3, 1, 1, kUnsaved);
  const std::string id = cluster.submit(job, settings);
  const std::vector<pid_t> before = pids_of(cluster.running(id));
  require_more_steps(job);
  cluster.write("c/spinning", "");
  eventually("the others to wait for it", [&] {
    return all_sleep({before[0], before[1]}) && process_state(before[2]) == 'R';
  });
  kill(before[1], SIGKILL);
  eventually("the end of the rank that spins", [&] { return !is_alive(before[2]); });
  fs::remove(cluster / "c/spinning");
  const Json status = cluster.running(id, 1);
  CHECK(pids_of(status)[0] == before[0]);
  CHECK_THAT(status["notices"].dump(), has("in the memory of 1 surviving rank"));
  CHECK(status["failures"][0]["rank"] == 1);
  stop_job(cluster, id, job);
  check_as_if_undisturbed(job, settings);
}

TEST_CASE("a failed rank's spare takes its place, unless warm_restart is false") {
  TestCluster cluster;
  const Process& worker = cluster.start_worker("a", 4);
  const JobFolder cold_job, warm_job;
  const std::string cold =
      cluster.submit(cold_job, layout(2, 1, 1, kUnsaved + Words{"fault_tolerance.warm_restart=false"}));
  const std::vector<pid_t> cold_ranks = pids_of(cluster.running(cold));
  const std::string warm = cluster.submit(warm_job, layout(2, 1, 1, kUnsaved));
  eventually("the spare", [&] { return cluster.status(warm)["ranks"][1]["warm_restart_ready"] == true; });
  CHECK(cluster.status(cold)["ranks"][1]["warm_restart_ready"] == false);

  const std::vector<pid_t> waiting = children_of(worker);
  const std::vector<pid_t> warm_ranks = pids_of(cluster.status(warm));
  kill(warm_ranks[1], SIGKILL);
  CHECK(std::ranges::count(waiting, pids_of(cluster.running(warm, 1))[1]) == 1);
  kill(cold_ranks[1], SIGKILL);
  CHECK(pids_of(cluster.running(cold, 1))[0] != cold_ranks[0]);
  // A survivor writes to the new attempt's log, and saves when it is told to stop.
  CHECK_THAT(text_of(stop_job(cluster, warm, warm_job)["reason"]), has("saved at step"));
  CHECK_THAT(cluster.call({"logs", warm, "--attempt", "1", "--rank", "0"}).out, has("surviving rank"));
  cluster.call({"cancel", cold});
  eventually("no process to be left", [&] { return children_of(worker).empty(); });
}

TEST_CASE("a spare that is suspended still ends with its job") {
  TestCluster cluster;
  const Process& worker = cluster.start_worker("a", 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, kUnsaved);
  const pid_t rank = pids_of(cluster.running(id))[0];
  eventually("the spare", [&] { return cluster.status(id)["ranks"][0]["warm_restart_ready"] == true; });
  std::vector<pid_t> spares = children_of(worker);
  std::erase(spares, rank);
  REQUIRE(spares.size() == 1);
  kill(spares[0], SIGSTOP);
  eventually("it to be suspended", [&] { return process_state(spares[0]) == 'T'; });
  stop_job(cluster, id, job);
  eventually("no process to be left", [&] { return children_of(worker).empty(); });
}

TEST_CASE("a killed node is replaced long before the heartbeat timeout, and the other node's ranks stay") {
  TestCluster cluster(kPatientHeartbeats);
  for (const char* node : {"a", "b", "c"}) cluster.start_worker(node, 1);
  const JobFolder job;
  const Words settings = layout(2, 1, 1, kUnsaved);
  const std::string id = cluster.submit(job, settings);
  const std::vector<pid_t> before = pids_of(cluster.running(id));
  require_more_steps(job);
  cluster.worker("a").signal(SIGKILL);
  const Json status = cluster.running(id, 1);
  CHECK(Json{status["failures"][0]["cause"], status["failures"][0]["node"]} == Json{"node_lost", "a"});
  CHECK(status["ranks"][0]["node"] == "c");
  CHECK(pids_of(status)[1] == before[1]);
  stop_job(cluster, id, job);
  CHECK(std::ssize(job.lines()) == job.last_step());
  check_as_if_undisturbed(job, settings);
}

TEST_CASE("an elastic job shrinks onto its survivors without waiting for a snapshot") {
  TestCluster cluster(kPatientHeartbeats);
  for (const char* node : {"a", "b"}) cluster.start_worker(node, 1);
  const JobFolder job;
  const Words settings = {kEndless, "data.validation=null", "train.optimizer.min_lr=1e-6"};
  const std::string id = cluster.submit(job, settings + Words{"resources.world_size={min: 1, max: 2}",
                                                              "fault_tolerance.snapshot_every=1000000"});
  const std::vector<pid_t> before = pids_of(cluster.running(id));
  require_more_steps(job);
  cluster.worker("a").signal(SIGKILL);
  CHECK(pids_of(cluster.running(id, 1)) == std::vector{before[1]});
  stop_job(cluster, id, job);
  CHECK(std::ssize(job.lines()) == job.last_step());
  const JobFolder alone;
  alone.run(settings + Words{fmt::format("train.steps={}", job.last_step())});
  check_same_curve(job.metrics(), alone.metrics(), 1e-5);
}

TEST_CASE("survivors wait for a missing node, and supply the lines of metrics that it took with it") {
  TestCluster cluster;
  for (const char* node : {"a", "b"}) cluster.start_worker(node, 1);
  const JobFolder job;
  const Words settings = layout(2, 1, 1, kUnsaved);
  const std::string id = cluster.submit(job, settings);
  const std::vector<pid_t> before = pids_of(cluster.running(id));
  eventually("ten steps", [&] { return job.last_step() >= 10; });
  cluster.worker("a").signal(SIGKILL);
  eventually("the job to wait",
             [&] { return text_of(cluster.status(id)["reason"]).starts_with("waiting for"); });
  fs::resize_file(job.output() / "metrics.jsonl", 1000);  // within a line
  cluster.start_worker("a", 1);
  CHECK(pids_of(cluster.running(id, 1))[1] == before[1]);
  stop_job(cluster, id, job);
  CHECK(std::ssize(job.lines()) == job.last_step());
  check_as_if_undisturbed(job, settings);
}

TEST_CASE("a waiting job's survivors give way to another job") {
  TestCluster cluster(kQuickHeartbeats);
  for (const char* node : {"a", "b"}) cluster.start_worker(node, 1);
  const JobFolder job, other;
  const std::string id = cluster.submit(job, layout(2, 1, 1, kUnsaved));
  const pid_t survivor = pids_of(cluster.running(id))[1];
  require_more_steps(job);
  cluster.worker("a").signal(SIGKILL);
  eventually("the job to wait",
             [&] { return text_of(cluster.status(id)["reason"]).starts_with("waiting for"); });
  CHECK(is_alive(survivor));
  cluster.running(cluster.submit(other, {kEndless}));
  CHECK_FALSE(is_alive(survivor));
}

TEST_CASE("a step whose validation a failure cuts short is validated, and gets its checkpoint as the best") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  std::string tokens;
  while (tokens.size() < 300'000) tokens += contents(golden("validation.uint16"));
  job.write("long.uint16", tokens);
  const std::string id = cluster.submit(
      job, layout(2, 1, 1,
                  {kEndless, "data.validation=" + (job / "long.uint16").string(), "train.validate_every=3",
                   "fault_tolerance={snapshot_every: never, keep_checkpoints: 100}"}));
  Json rank;
  eventually("a validation",
             [&] { return (rank = cluster.status(id)["ranks"][0])["phase"] == "validation"; });
  kill(rank["pid"], SIGKILL);
  const int64_t step = rank["step"].get<int64_t>() + 1;
  eventually("the step after it", [&] { return job.last_step() > step; });
  cluster.call({"cancel", id});
  CHECK_THAT(cluster.finish(id)["notices"].dump(), has("surviving rank"));
  CHECK(job.metrics().at(step - 1).contains("validation_loss"));
  CHECK_THAT(join(job.checkpoints(), " "), has(fmt::format("step-{:08}-", step)));
}

}  // namespace tlcoord::test
