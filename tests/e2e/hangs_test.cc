#include <thread>

#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

const std::string kQuickDeadline = "fault_tolerance.progress_timeout=2s";

// For tests that nothing happens, where the time itself is the trouble.
void outlast_the_deadlines() { std::this_thread::sleep_for(std::chrono::seconds(4)); }

Json first_failure(const TestCluster& cluster, const std::string& id) {
  eventually("a failure", [&] { return !cluster.status(id)["failures"].empty(); });
  return cluster.status(id)["failures"][0];
}

}  // namespace

TEST_CASE("a rank that is suspended or spins is named, with those that wait for it") {
  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b", "c"}) cluster.start_bad_worker(name, 1);
  const JobFolder job;
  const bool spins = GENERATE(false, true);
  const Words settings = GENERATE(layout(3, 1, 1, {kEndless}), layout(1, 1, 3, {kEndless, kQuickDeadline}));
  const std::string id = cluster.submit(job, settings);
  const pid_t culprit = cluster.running(id)["ranks"][1]["pid"];
  require_more_steps(job);
  spins ? static_cast<void>(cluster.write("b/spinning", "")) : static_cast<void>(kill(culprit, SIGSTOP));

  const Json failure = first_failure(cluster, id);
  fs::remove(cluster / "b/spinning");
  CHECK(Json{failure["cause"], failure["rank"], failure["node"]} == Json{"stalled", 1, "b"});
  CHECK_THAT(text_of(failure["detail"]),
             has(spins ? "no progress for" : "suspended for") && has("waiting for it in the"));
  cluster.running(id, 1);
  CHECK(!is_alive(culprit));
}

TEST_CASE("a suspended rank is named even if its peers give up first") {
  TestCluster cluster({"--heartbeat-interval", "200ms", "--heartbeat-timeout", "1m"});
  cluster.start_worker("a", 2);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(2, 1, 1, {kEndless, "communication.timeout=3s"}));
  kill(cluster.running(id)["ranks"][1]["pid"], SIGSTOP);
  CHECK(first_failure(cluster, id)["rank"] == 1);
  CHECK_THAT(cluster.call({"logs", id, "--attempt", "0"}).out, has("communication.timeout"));
}

TEST_CASE("a slow start or save, or a pause of a daemon or on request, is no stall") {
  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b"}) cluster.start_bad_worker(name, 1);
  cluster.call({"drain", "a"});  // so that b prepares the job
  const JobFolder job;
  const auto hold_up_disk = [&] {
    cluster.write("b/stuck-disk", "");
    outlast_the_deadlines();
    fs::remove(cluster / "b/stuck-disk");
  };
  const Words settings = layout(2, 1, 1, {kEndless, kQuickDeadline, "fault_tolerance.checkpoint_every=5"});
  const std::string id = cluster.submit(job, settings, {"--wait-for-workers"});
  eventually("the prepare step",
             [&] { return text_of(cluster.status(id)["reason"]).starts_with("waiting for workers"); });
  CHECK(text_of(cluster.status(id)["reason"]).find("'tlcoord nodes' explains: a") != std::string::npos);
  cluster.write("a/stuck-disk", "");
  cluster.call({"undrain", "a"});
  outlast_the_deadlines();
  REQUIRE(cluster.status(id)["state"] == "starting");
  fs::remove(cluster / "a/stuck-disk");
  cluster.running(id);
  require_more_steps(job);

  hold_up_disk();
  require_more_steps(job);

  cluster.coordinator().signal(SIGSTOP);
  outlast_the_deadlines();
  cluster.coordinator().signal(SIGCONT);

  cluster.call({"signal", id, "STOP"});
  outlast_the_deadlines();
  cluster.call({"signal", id, "CONT"});
  require_more_steps(job);
  const int64_t step = job.last_step();
  eventually("fresh reports", [&] { return cluster.status(id)["step"] > step + 50; });
  CHECK(cluster.status(id)["failures"] == Json::array());
  CHECK(cluster.status(id)["reason"] == "");
}

TEST_CASE("a program's hang is seen through its progress file, and a slow start is none") {
  TestCluster cluster(kQuickHeartbeats);
  cluster.start_worker("a", 2);
  const bool is_behind = GENERATE(true, false);
  const ScriptJob job(fmt::format(R"(sleep 3; echo "{{\"step\": $(({}))}}" >> $TL_PROGRESS_FILE; {})",
                                  is_behind ? "5 - RANK" : "5", kIdle),
                      2);
  const Json failure = first_failure(cluster, cluster.submit(job, {kQuickDeadline}));
  CHECK(failure["cause"] == "stalled");
  CHECK(failure["rank"] == (is_behind ? Json(1) : Json()));
  CHECK_THAT(text_of(failure["detail"]), has(is_behind ? "after step 4" : "the culprit is unknown"));
}

TEST_CASE("a program's own phase has its own deadline") {
  TestCluster cluster(kQuickHeartbeats);
  cluster.start_worker("a", 1);
  const ScriptJob job(R"(echo '{"step": 1, "phase": "save"}' >> $TL_PROGRESS_FILE; )" + kIdle);
  const std::string id = cluster.submit(job, {"fault_tolerance.progress_timeout={step: 1ms, save: 1s}"});
  CHECK_THAT(text_of(first_failure(cluster, id)["detail"]), has("while saving"));
}

TEST_CASE("a suspended program is noticed without a progress file, under a wrapper too") {
  TestCluster cluster(kQuickHeartbeats);
  cluster.start_worker("a", 2);
  const ScriptJob job("sh -c 'echo $$ > pid$RANK; exec sleep 1000'; true", 2);
  const std::string id = cluster.submit(job, {});
  kill(job.pid_in("pid1"), SIGSTOP);
  const Json failure = first_failure(cluster, id);
  CHECK(Json{failure["cause"], failure["rank"]} == Json{"stalled", 1});
}

TEST_CASE("a rank that computes slower is named, and nobody before that") {
  TestCluster cluster;
  for (const char* name : {"a", "b", "c"}) cluster.start_bad_worker(name, 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(3, 1, 1, {kEndless}));
  eventually("some steps", [&] { return cluster.status(id)["step"] > 20; });
  CHECK(cluster.status(id)["stragglers"].empty());

  cluster.write("c/slow", "");
  eventually("a straggler", [&] { return !cluster.status(id)["stragglers"].empty(); });
  const Json status = cluster.status(id);
  REQUIRE(status["stragglers"].size() == 1);
  CHECK(status["stragglers"][0]["node"] == "c");
  CHECK_THAT(cluster.call({"status", id}).out, has("rank 2 on c computes for"));
  eventually("the imbalance to show", [&] { return cluster.status(id)["stats"]["load_imbalance"] > 0.5; });
}

}  // namespace tlcoord::test
